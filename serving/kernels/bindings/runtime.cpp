// The native executor: weights, programs and sessions.
#include <nanobind/stl/string.h>

#include "bindings/session.h"

namespace rnnserve {
namespace {

using ViewFields = std::tuple<int, int, int, bool>;

std::vector<View> views(const std::vector<ViewFields>& all) {
  std::vector<View> result;
  for (const auto& [buffer, column, width, shared] : all)
    result.push_back({buffer, column, width, shared});
  return result;
}

void make_matrix(Matrix* self, FloatArray<2> weight, FloatArray<1> bias) {
  require(bias.size() == weight.shape(0), "a bias does not fit its weights");
  new (self) Matrix(weight.data(), bias.data(), size_of(weight, 0), size_of(weight, 1));
}

void make_int8_matrix(Matrix* self, Array<const int8_t, 2> weight, FloatArray<1> scales,
                      FloatArray<1> bias) {
  require(bias.size() == weight.shape(0) && scales.size() == bias.size(),
          "a bias or scale does not fit its weights");
  new (self)
      Matrix(weight.data(), scales.data(), bias.data(), size_of(weight, 0), size_of(weight, 1));
}

void make_table(Table* self, FloatArray<2> embedding, std::shared_ptr<Matrix> layer) {
  new (self) Table(embedding.data(), size_of(embedding, 0), size_of(embedding, 1), layer);
}

void make_instruction(Instruction* self, Op op, const std::vector<ViewFields>& outputs,
                      const std::vector<ViewFields>& inputs, std::shared_ptr<Matrix> matrix,
                      std::shared_ptr<Table> table, std::optional<FloatArray<2>> constants,
                      float epsilon, bool backward, std::vector<Instruction> body, size_t index) {
  Instruction made{op, views(outputs), views(inputs), matrix, table, nullptr,
                   0,  epsilon,        backward,      body,   index};
  if (constants) {
    made.constants_width = size_of(*constants, 1);
    made.constants = std::make_shared<Buffer<float>>(
        Buffer<float>::copy_of(constants->data(), constants->shape(0), made.constants_width));
  }
  new (self) Instruction(std::move(made));
}

void make_program(Program* self, std::vector<int> widths, std::vector<Instruction> instructions,
                  const std::vector<ViewFields>& inputs, const std::vector<ViewFields>& outputs) {
  new (self) Program(widths, std::move(instructions), views(inputs), views(outputs));
}

void make_shortlist(Shortlist* self, std::shared_ptr<Matrix> output, IntArray common,
                    IntArray offsets, IntArray targets) {
  const auto copy = [](IntArray a) { return std::vector<int32_t>(a.data(), a.data() + a.size()); };
  new (self) Shortlist(output, copy(common), copy(offsets), copy(targets));
}

void make_head(Head* self, std::vector<std::shared_ptr<Matrix>> layers,
               const std::vector<ViewFields>& readouts, Averaging averaging,
               const std::vector<ViewFields>& shares,
               const std::vector<std::tuple<size_t, ViewFields, int>>& pointers,
               std::vector<size_t> shown, int32_t unknown, std::optional<int32_t> copy_unknown) {
  new (self) Head{{layers.begin(), layers.end()},
                  views(readouts),
                  averaging,
                  views(shares),
                  {},
                  shown,
                  unknown,
                  copy_unknown};
  for (const auto& [pool, share, first] : pointers) {
    self->pointers.push_back({pool, views({share})[0], first});
  }
}

void make_session(NamedSession* self, std::shared_ptr<Program> encoder,
                  std::shared_ptr<Program> step, const Head& head,
                  const std::vector<std::optional<FloatArray<1>>>& given,
                  std::shared_ptr<Shortlist> shortlist, int slots, int rows,
                  std::vector<std::string> inputs, std::shared_ptr<Team> team) {
  std::vector<const float*> vs;
  for (const auto& v : given) {
    const size_t keys = 2 * vs.size();
    require(
        keys < encoder->outputs.size() && (!v || size_of(*v, 0) == encoder->outputs[keys].width),
        "v does not fit the encoder's keys");
    vs.push_back(v ? v->data() : nullptr);
  }
  new (self) NamedSession(encoder, step, head, vs, shortlist, slots, rows, team);
  self->input_names = std::move(inputs);
}

std::vector<int> admit(NamedSession& session, nb::handle given) {
  std::vector<Arrival> arrivals = session.read(given);
  const nb::gil_scoped_release release;
  return session.admit(std::move(arrivals));
}

// For benchmarks, which compare the products with other libraries'.
void multiply(const Matrix& matrix, FloatArray<2> x, int repeats) {
  require(size_of(x, 1) == matrix.inputs(), "the rows do not fit the matrix");
  const int rows = size_of(x, 0);
  const Buffer<float> inputs = Buffer<float>::copy_of(x.data(), rows, matrix.inputs());
  const Buffer<float> outputs(rows, matrix.outputs());
  Workspace workspace;
  while (repeats-- > 0)
    matrix.apply(inputs[0], inputs.stride(), rows, outputs[0], outputs.stride(), workspace);
}

nb::tuple step(NamedSession& session, nb::handle given) {
  const Rows rows = checked_rows(given);
  const Candidates candidates = [&] {
    const nb::gil_scoped_release release;
    return session.step(rows);
  }();
  return candidate_fields(candidates, rows.count());
}

}  // namespace

void bind_runtime(nb::module_& module) {
  nb::enum_<Op>(module, "Op")
      .value("LOOK_UP", Op::kLookUp)
      .value("POSITION", Op::kPosition)
      .value("LINEAR", Op::kLinear)
      .value("COPY", Op::kCopy)
      .value("ADD", Op::kAdd)
      .value("SUBTRACT", Op::kSubtract)
      .value("MULTIPLY", Op::kMultiply)
      .value("SIGMOID", Op::kSigmoid)
      .value("TANH", Op::kTanh)
      .value("RELU", Op::kRelu)
      .value("LAYER_NORM", Op::kLayerNorm)
      .value("GRU", Op::kGru)
      .value("LSTM", Op::kLstm)
      .value("ATTENTION", Op::kAttention)
      .value("FILL", Op::kFill)
      .value("MEAN", Op::kMean)
      .value("SCAN", Op::kScan);
  nb::class_<Matrix>(module, "Matrix")
      .def("__init__", make_matrix, "weight"_a.noconvert(), "bias"_a)
      .def("__init__", make_int8_matrix, "weight"_a.noconvert(), "scales"_a, "bias"_a)
      .def("multiply", multiply)
      .def_prop_ro("outputs", &Matrix::outputs);
  nb::class_<Table>(module, "Table")
      .def("__init__", make_table, "embedding"_a, "layer"_a.none())
      .def_prop_ro("width", &Table::width);
  nb::class_<Instruction>(module, "Instruction")
      .def("__init__", make_instruction, "op"_a, "outputs"_a, "inputs"_a, "matrix"_a = nb::none(),
           "table"_a = nb::none(), "constants"_a = nb::none(), "epsilon"_a = 0.0f,
           "backward"_a = false, "body"_a = nb::tuple(), "index"_a = 0);
  nb::class_<Program>(module, "Program").def("__init__", make_program);
  nb::class_<Shortlist>(module, "Shortlist").def("__init__", make_shortlist);
  nb::enum_<Averaging>(module, "Averaging")
      .value("NONE", Averaging::kNone)
      .value("LOG_PROBABILITIES", Averaging::kLogProbabilities)
      .value("PROBABILITIES", Averaging::kProbabilities)
      .value("EXPONENTIALS", Averaging::kExponentials);
  nb::class_<Head>(module, "Head")
      .def("__init__", make_head, "layers"_a, "readouts"_a, "averaging"_a = Averaging::kNone,
           "shares"_a = nb::tuple(), "pointers"_a = nb::tuple(), "shown"_a = nb::tuple(),
           "unknown"_a = 0, "copy_unknown"_a = nb::none());
  nb::class_<Team>(module, "Team").def(nb::init<int>());
  nb::class_<NamedSession>(module, "Session")
      .def("__init__", make_session, "encoder"_a, "step"_a, "head"_a, "vs"_a, "shortlist"_a.none(),
           "slots"_a, "rows"_a, "inputs"_a = nb::tuple(), "team"_a = nb::none())
      .def("admit", admit)
      .def("step", step)
      .def("release", [](NamedSession& session, const std::vector<int>& slots) {
        for (const int slot : slots) session.release(slot);
      });
}

}  // namespace rnnserve
