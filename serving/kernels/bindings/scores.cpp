// Raw additive scores and their gradients, for the PyTorch layer.
#include <numeric>

#include "bindings/arrays.h"
#include "runtime/buffer.h"
#include "simd/dispatch.h"

namespace rnnserve {
namespace {

// Padded copies of one sentence's queries and keys, factored unless one is out of that range.
class Operands {
 public:
  Operands(FloatArray<3> query, FloatArray<3> keys, FloatArray<1> v)
      : B(size_of(query, 0)), N(size_of(query, 1)), M(size_of(keys, 1)), A(size_of(v, 0)),
        query_(query.data()), keys_(keys.data()), staged_(N + M, A) {
    require(fits(query, N, A) && fits(keys, M, A), "the query, keys and v do not fit together");
  }

  template <typename AnyArray>
  bool fits(const AnyArray& array, int rows, int columns) const {
    return size_of(array, 0) == B && size_of(array, 1) == rows && size_of(array, 2) == columns;
  }

  Scoring stage(size_t sentence) {
    copy(sentence);
    for (int r = 0; r < N + M; ++r) {
      if (!kernels().factor(staged_[r], A, staged_[r])) {
        copy(sentence);
        return Scoring::kAdditive;
      }
    }
    return Scoring::kFactored;
  }

  Block queries(int first) const { return staged_.block(first, std::min(kGroup, N - first), A); }
  Block keys() const { return staged_.block(N, M, A); }

  const int B, N, M, A;

 private:
  void copy(size_t b) {
    for (int n = 0; n < N; ++n) std::copy_n(query_ + (b * N + n) * A, A, staged_[n]);
    for (int j = 0; j < M; ++j) std::copy_n(keys_ + (b * M + j) * A, A, staged_[N + j]);
  }

  const float *query_, *keys_;
  Buffer<float> staged_;
};

void additive_scores(FloatArray<3> query, FloatArray<3> keys, FloatArray<1> v,
                     Array<float, 3> scores) {
  Operands in(query, keys, v);
  require(in.fits(scores, in.N, in.M), "the scores do not fit the query and the keys");
  const nb::gil_scoped_release release;
  const auto padded_v = Buffer<float>::copy_of(v.data(), 1, in.A);
  const float left_out = std::accumulate(v.data(), v.data() + in.A, 0.0);  // by the kernel
  for (size_t b = 0; b < size_t(in.B); ++b) {
    const Scoring scoring = in.stage(b);
    for (int n = 0; n < in.N; n += kGroup) {
      const Block queries = in.queries(n);
      const Block y{scores.data() + (b * in.N + n) * in.M, size_t(in.M), queries.rows, in.M};
      kernels().score(scoring, queries, padded_v[0], in.keys(), y, {});
      std::for_each(y[0], y[y.rows], [left_out](float& score) { score += left_out; });
    }
  }
}

void additive_gradients(FloatArray<3> query, FloatArray<3> keys, FloatArray<1> v,
                        FloatArray<3> by_score, Array<float, 3> by_query, Array<float, 3> by_key,
                        Array<double, 2> by_v) {
  Operands in(query, keys, v);
  const int N = in.N, M = in.M, A = in.A;
  require(in.fits(by_score, N, M) && in.fits(by_query, N, A) && in.fits(by_key, M, A) &&
              size_of(by_v, 0) == in.B && size_of(by_v, 1) == A,
          "the gradients do not fit the query and the keys");
  const nb::gil_scoped_release release;
  const Buffer<float> query_sums(kGroup, A), key_sums(M, A), v_sums(1, A);
  const auto times_v = [&](const float* sums, float* y) {
    std::transform(sums, sums + A, v.data(), y, std::multiplies());
  };
  for (size_t b = 0; b < size_t(in.B); ++b) {
    const Scoring scoring = in.stage(b);
    double* v_total = by_v.data() + b * A;
    std::fill_n(v_total, A, 0);
    std::fill(key_sums[0], key_sums[M], 0);
    for (int n = 0; n < N; n += kGroup) {
      const Block queries = in.queries(n);
      float* given = const_cast<float*>(by_score.data()) + (b * N + n) * M;
      kernels().score_gradients(scoring, queries, in.keys(), {given, size_t(M), queries.rows, M},
                                query_sums.block(0, queries.rows, A), key_sums.block(0, M, A),
                                v_sums[0]);
      std::transform(v_total, v_total + A, v_sums[0], v_total, std::plus());
      for (int r = 0; r < queries.rows; ++r) {
        times_v(query_sums[r], by_query.data() + (b * N + n + r) * A);
      }
    }
    for (int j = 0; j < M; ++j) times_v(key_sums[j], by_key.data() + (b * M + j) * A);
  }
}

}  // namespace

void bind_scores(nb::module_& module) {
  module.def("additive_scores", additive_scores, "query"_a, "keys"_a, "v"_a,
             "scores"_a.noconvert());
  module.def("additive_gradients", additive_gradients, "query"_a, "keys"_a, "v"_a, "by_score"_a,
             "by_query"_a.noconvert(), "by_key"_a.noconvert(), "by_v"_a.noconvert());
}

}  // namespace rnnserve
