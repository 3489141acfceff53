#include "runtime/program.h"

#include "require.h"
#include "simd/dispatch.h"

namespace rnnserve {
namespace {

void check_views(const std::vector<View>& views, const std::vector<int>& widths) {
  for (const View& view : views) {
    require(size_t(view.buffer) < widths.size() && view.column >= 0 && view.width > 0 &&
                view.width <= widths[view.buffer] - view.column,
            "a view is outside its buffer");
  }
}

bool have_widths(const std::vector<View>& views, std::vector<int> widths) {
  return std::equal(views.begin(), views.end(), widths.begin(), widths.end(),
                    [](const View& view, int width) { return view.width == width; });
}

bool sizes_fit(const Instruction& i) {
  const int n = i.outputs[0].width;
  if (!have_widths(i.outputs, std::vector<int>(i.op == Op::kLstm ? 2 : 1, n))) return false;
  switch (i.op) {
    case Op::kPosition:
    case Op::kLookUp: return i.table && i.table->width() == n && !i.outputs[0].shared;
    case Op::kLinear:
      return i.matrix && i.matrix->outputs() == n && have_widths(i.inputs, {i.matrix->inputs()}) &&
             i.inputs[0].shared == i.outputs[0].shared;
    case Op::kCopy:
    case Op::kSigmoid:
    case Op::kTanh:
    case Op::kRelu:
    case Op::kMean: return have_widths(i.inputs, {n});
    case Op::kSubtract:
    case Op::kMultiply:
    case Op::kAdd: return have_widths(i.inputs, {n, n});
    case Op::kLayerNorm:
      return i.constants_width == n && i.constants->rows() == 2 && have_widths(i.inputs, {n});
    case Op::kGru:
      return have_widths(i.inputs, {3 * n, 3 * n, n}) ||
             have_widths(i.inputs, {3 * n, 3 * n, n, 3 * n});
    case Op::kLstm:
      return have_widths(i.inputs, {4 * n, 4 * n, n}) ||
             have_widths(i.inputs, {4 * n, 4 * n, n, 4 * n});
    case Op::kAttention: return i.inputs.size() == 1 && i.inputs[0].shared == i.outputs[0].shared;
    case Op::kFill: return i.constants_width == n && i.constants->rows() == 1;
    case Op::kScan: {
      const int gates = i.inputs.empty() ? 0 : i.inputs[0].width;
      return have_widths(i.inputs, {gates, gates, n, n}) ||
             have_widths(i.inputs, {gates, gates, n, n, n, n});
    }
  }
  return false;
}

void check_all(const std::vector<Instruction>& instructions, const std::vector<int>& widths) {
  for (const Instruction& i : instructions) {
    check_views(i.inputs, widths);
    check_views(i.outputs, widths);
    require(!i.outputs.empty() && sizes_fit(i), "an operator's sizes do not fit together");
    for (const View& y : i.outputs) {
      require(i.op == Op::kCopy || y.width == widths[y.buffer], "only a copy writes part of a row");
    }
    check_all(i.body, widths);
  }
}

// Products and attention need evenly spaced rows, and no other instruction may write to a table.
void find_borrowers(const std::vector<Instruction>& instructions, std::vector<bool>& offered,
                    std::vector<bool>& barred) {
  for (const Instruction& i : instructions) {
    for (const View& y : i.outputs) (i.op == Op::kLookUp ? offered : barred)[y.buffer] = true;
    if (i.op == Op::kLinear || i.op == Op::kAttention) barred[i.inputs[0].buffer] = true;
    if (i.op != Op::kScan) continue;
    (i.inputs[1].column ? barred : offered)[i.inputs[1].buffer] = true;
    for (size_t s = 2; s < i.inputs.size(); ++s) barred[i.inputs[s].buffer] = true;
    find_borrowers(i.body, offered, barred);
  }
}

}  // namespace

Program::Program(std::vector<int> widths, std::vector<Instruction> instructions,
                 std::vector<View> inputs, std::vector<View> outputs)
    : widths(widths), instructions(std::move(instructions)), inputs(inputs), outputs(outputs) {
  for (const int width : widths) require(width > 0 && width <= 1 << 20, "a row's width is absurd");
  check_all(this->instructions, widths);
  check(inputs);
  check(outputs);
  std::vector<bool> barred(widths.size());
  for (const View& state : inputs) barred[state.buffer] = true;
  borrows.resize(widths.size());
  find_borrowers(this->instructions, borrows, barred);
  for (size_t i = 0; i < widths.size(); ++i) borrows[i] = borrows[i] && !barred[i];
}

void Program::check(const std::vector<View>& views) const { check_views(views, widths); }

Machine::Machine(std::shared_ptr<const Program> program, std::vector<Pool>& pools,
                 Workspace& workspace)
    : program_(program),
      pools_(pools),
      workspace_(workspace),
      buffers_(program->widths.size()),
      borrowed_(program->widths.size()),
      weights_(pools.size()) {}

void Machine::reserve(int rows) {
  for (size_t i = 0; i < buffers_.size(); ++i) {
    buffers_[i].reserve(rows, program_->widths[i]);
    if (program_->borrows[i]) borrowed_[i].assign(rows, buffers_[i][0]);
  }
}

void Machine::run(const Batch& batch) {
  for (Weights& weights : weights_) weights.rows.reserve(batch.tokens.size(), batch.longest);
  for (const Instruction& instruction : program_->instructions) {
    const auto& rows = instruction.outputs[0].shared ? batch.slots : batch.tokens;
    execute(instruction, batch, int(rows.size()));
  }
}

const float* Machine::weights(size_t pool, const Batch& batch, int index) const {
  return weights_[pool].rows[weights_[pool].shared ? batch.shared_row[index] : index];
}

void Machine::execute(const Instruction& i, const Batch& batch, int rows) {
  const View& y = i.outputs[0];
  if (i.op == Op::kLookUp) {
    require(i.index <= batch.features.size(), "a sentence lacks one of the encoder's inputs");
    const auto& ids = i.index ? batch.features[i.index - 1] : batch.tokens;
    float** found = borrowed_[y.buffer].empty() ? nullptr : borrowed_[y.buffer].data();
    i.table->look_up(ids.data(), rows, buffers_[y.buffer][0], stride(y), workspace_, found);
  } else if (i.op == Op::kPosition) {
    for (int r = 0; r < rows; ++r) {
      const int32_t position = std::min(batch.positions[r], i.table->tokens() - 1);
      i.table->look_up(&position, 1, row(y, r), stride(y), workspace_);
    }
  } else if (i.op == Op::kLinear) {
    const View& x = i.inputs[0];
    i.matrix->apply(row(x, 0), stride(x), rows, row(y, 0), stride(y), workspace_);
  } else if (i.op == Op::kAttention) {
    attend(i, batch, rows);
  } else if (i.op == Op::kScan) {
    scan(i, batch);
  } else {
    for (int index = 0; index < rows; ++index) execute_row(i, batch, index);
  }
}

void Machine::execute_row(const Instruction& i, const Batch& batch, int index) {
  const Kernels& simd = kernels();
  const View& output = i.outputs[0];
  const int width = output.width, shared_index = output.shared ? index : batch.shared_row[index];
  float* y = row(output, index);
  const auto x = [&](int n) { return row(i.inputs[n], i.inputs[n].shared ? shared_index : index); };
  const auto more = [&] { return i.inputs.size() > 3 ? x(3) : nullptr; };
  switch (i.op) {
    case Op::kCopy: std::copy_n(x(0), width, y); break;
    case Op::kFill: std::copy_n((*i.constants)[0], width, y); break;
    case Op::kAdd: simd.add(x(0), x(1), width, y); break;
    case Op::kSubtract: simd.subtract(x(0), x(1), width, y); break;
    case Op::kMultiply: simd.multiply_each(x(0), x(1), width, y); break;
    case Op::kSigmoid: simd.sigmoid(x(0), width, y); break;
    case Op::kTanh: simd.tanh(x(0), width, y); break;
    case Op::kRelu: simd.relu(x(0), width, y); break;
    case Op::kGru: simd.gru(x(0), more(), x(1), x(2), width, y); break;
    case Op::kLstm: simd.lstm(x(0), more(), x(1), x(2), width, y, row(i.outputs[1], index)); break;
    case Op::kMean: mean(i.inputs[0], output, batch, shared_index); break;
    case Op::kLayerNorm:
      simd.layer_norm(x(0), (*i.constants)[0], (*i.constants)[1], i.epsilon, width, y);
      break;
    default: break;
  }
}

void Machine::attend(const Instruction& i, const Batch& batch, int rows) {
  require(i.index < pools_.size(), "an attention has no pool");
  const View &query = i.inputs[0], &context = i.outputs[0];
  weights_[i.index].shared = context.shared;
  const auto slot = [&](int r) { return batch.slots[context.shared ? r : batch.shared_row[r]]; };
  for (int from = 0, to = 0; from < rows; from = to) {
    while (to < rows && slot(to) == slot(from)) ++to;
    const auto block = [&](const View& view) {
      return Block{row(view, from), stride(view), to - from, view.width};
    };
    pools_[i.index].attend(slot(from), block(query),
                           weights_[i.index].rows.block(from, to - from, batch.longest),
                           block(context));
  }
}

// The sentences that reach a position are always the first rows, so nothing is padded.
void Machine::scan(const Instruction& i, const Batch& batch) {
  const auto copy = [this](const View& from, int from_row, const View& to, int to_row, int rows) {
    for (int r = 0; r < rows; ++r)
      std::copy_n(row(from, from_row + r), to.width, row(to, to_row + r));
  };
  const int positions = int(batch.starts.size()) - 1, states = int(i.inputs.size()) / 2 - 1;
  const View *state = &i.inputs[2], *next_state = state + states;
  for (int done = 0; done < positions; ++done) {
    const int t = i.backward ? positions - 1 - done : done;
    const int start = batch.starts[t], rows = batch.starts[t + 1] - start;
    if (std::vector<float*>& position = borrowed_[i.inputs[1].buffer]; position.empty()) {
      copy(i.inputs[0], start, i.inputs[1], 0, rows);
    } else {
      for (int r = 0; r < rows; ++r) position[r] = row(i.inputs[0], start + r);
    }
    for (const Instruction& inner : i.body) execute(inner, batch, rows);
    for (int s = 0; s < states; ++s) copy(next_state[s], 0, state[s], 0, rows);
    copy(state[0], 0, i.outputs[0], start, rows);
  }
}

void Machine::mean(const View& x, const View& y, const Batch& batch, int sentence) {
  float* sum = row(y, sentence);
  std::fill_n(sum, y.width, 0);
  size_t t = 0;
  for (; t + 1 < batch.starts.size() && batch.starts[t] + sentence < batch.starts[t + 1]; ++t) {
    kernels().add(sum, row(x, batch.starts[t] + sentence), y.width, sum);
  }
  for (int column = 0; column < y.width; ++column) sum[column] /= float(t);
}

}  // namespace rnnserve
