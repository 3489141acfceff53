#include "bindings/arrays.h"
#include "simd/dispatch.h"

NB_MODULE(_kernels, module) {
  using namespace rnnserve;
  nb::set_leak_warnings(false);  // an engine's threads may outlive the interpreter
  module.def("instruction_set", [] { return kernels().name; });
  module.def("instruction_sets", [] {
    nb::list names;
    for (const Kernels* usable : usable_kernels()) names.append(usable->name);
    return names;
  });
  bind_operations(module);
  bind_scores(module);
  bind_runtime(module);
  bind_search(module);
}
