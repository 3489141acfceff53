// The fused kernels on their own: attention, and log-softmax with top-k.
#include "bindings/arrays.h"
#include "runtime/pool.h"
#include "runtime/select.h"
#include "simd/dispatch.h"

namespace rnnserve {
namespace {

// Rows `first` to `first + count` of an array, whose leading axes are taken as one.
template <typename AnyArray>
Block rows_of(const AnyArray& array, size_t first, size_t count) {
  const int width = size_of(array, array.ndim() - 1);
  return {const_cast<float*>(array.data()) + first * width, size_t(width), int(count), width};
}

void additive_attention(FloatArray<3> query, FloatArray<3> keys, FloatArray<3> values,
                        FloatArray<1> v, std::optional<Array<const bool, 3>> mask,
                        Array<float, 3> context, Array<float, 3> weights) {
  const size_t B = query.shape(0), N = size_of(query, 1), A = size_of(query, 2);
  const size_t M = size_of(keys, 1), D = size_of(values, 2);
  const auto is = [B](const auto& array, size_t rows, size_t columns) {
    return array.shape(0) == B && array.shape(1) == rows && array.shape(2) == columns;
  };
  require(is(keys, M, A) && is(values, M, D) && v.size() == A && is(context, N, D) &&
              is(weights, N, M) && (!mask || is(*mask, N, M) || is(*mask, 1, M)),
          "the shapes of the arrays do not fit together");
  const nb::gil_scoped_release release;
  Pool pool(1, int(A), int(D), v.data());
  for (size_t b = 0; b < B; ++b) {
    pool.write(
        0, int(M), [&](int j) { return keys.data() + (b * M + j) * A; },
        [&](int j) { return values.data() + (b * M + j) * D; });
    Mask hidden;
    if (mask) hidden = {mask->data() + b * mask->shape(1) * M, mask->shape(1) == 1 ? 0 : M};
    pool.attend(0, rows_of(query, b * N, N), rows_of(weights, b * N, N), rows_of(context, b * N, N),
                hidden);
  }
}

void write_slot(Pool& pool, int slot, FloatArray<2> keys, FloatArray<2> values) {
  const size_t A = pool.key_size(), D = pool.value_size();
  require(keys.shape(0) == values.shape(0) && keys.shape(1) == A && values.shape(1) == D,
          "the keys and values do not fit the pool");
  const nb::gil_scoped_release release;
  pool.write(
      slot, size_of(keys, 0), [&](int j) { return keys.data() + j * A; },
      [&](int j) { return values.data() + j * D; });
}

void attend(Pool& pool, FloatArray<2> query, IntArray slots, Array<float, 2> context,
            Array<float, 2> weights) {
  const size_t rows = size_of(slots, 0);
  require(query.shape(0) == rows && context.shape(0) == rows && weights.shape(0) == rows,
          "the arrays differ in their rows");
  const nb::gil_scoped_release release;
  for (size_t from = 0, to = 0; from < rows; from = to) {
    while (to < rows && slots(to) == slots(from)) ++to;
    pool.attend(slots(from), rows_of(query, from, to - from), rows_of(weights, from, to - from),
                rows_of(context, from, to - from));
  }
}

nb::tuple select_all(FloatArray<2> logits, nb::handle given, bool normalise) {
  const Rows rows = checked_rows(given);
  const size_t V = size_of(logits, 1), k = rows.top_k;
  require(size_of(logits, 0) == rows.count() && V > 0, "the logits do not fit the rows");
  std::vector<int32_t> tokens(rows.count() * k);
  std::vector<float> log_probabilities(rows.count() * k);
  {
    const nb::gil_scoped_release release;
    const Buffer<float> padded(1, V);
    for (int r = 0; r < rows.count(); ++r) {
      std::copy_n(logits.data() + r * V, V, padded[0]);
      const float total = kernels().log_sum_exp(padded[0], int(V));  // not finite if a logit is NaN
      select(rows, r, {int(V)}, padded[0], normalise ? total : 0 * total, &tokens[r * k],
             &log_probabilities[r * k]);
    }
  }
  return candidate_fields({rows.top_k, tokens.data(), log_probabilities.data(), nullptr, 0},
                          rows.count());
}

}  // namespace

void bind_operations(nb::module_& module) {
  module.def("additive_attention", additive_attention, "query"_a, "keys"_a, "values"_a, "v"_a,
             "mask"_a.none(), "context"_a.noconvert(), "weights"_a.noconvert());
  module.def("select", select_all, "logits"_a, "rows"_a, "normalise"_a = true);
  nb::class_<Pool>(module, "Pool")
      .def(
          "__init__",
          [](Pool* self, int slots, int key_size, int value_size, std::optional<FloatArray<1>> v) {
            require(!v || size_of(*v, 0) == key_size, "v does not fit the keys");
            new (self) Pool(slots, key_size, value_size, v ? v->data() : nullptr);
          },
          "slots"_a, "key_size"_a, "value_size"_a, "v"_a.none())
      .def("write", write_slot)
      .def("attend", attend, "query"_a, "slots"_a, "context"_a.noconvert(), "weights"_a.noconvert())
      .def("length", &Pool::length)
      .def("release", &Pool::release);
}

}  // namespace rnnserve
