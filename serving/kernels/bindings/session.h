// A session that knows its inputs by name, so that it can read Python's `Arrival`.
#pragma once

#include <string>

#include "bindings/arrays.h"
#include "runtime/session.h"

namespace rnnserve {

struct NamedSession : Session {
  using Session::Session;
  std::vector<std::string> input_names;

  std::vector<Arrival> read(nb::handle given) const {
    using Ids = std::vector<int32_t>;
    std::vector<Arrival> arrivals;
    for (const nb::handle each : given) {
      arrivals.push_back(
          {nb::cast<int>(each[0]), nb::cast<Ids>(each[1]), nb::cast<bool>(each[2]), {}});
      for (const std::string& name : input_names) {
        arrivals.back().inputs.push_back(nb::cast<Ids>(each[3][name.c_str()]));
      }
    }
    return arrivals;
  }
};

}  // namespace rnnserve
