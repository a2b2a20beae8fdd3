#include "loaders/aoa/inverse.h"

#include <algorithm>

#include "loaders/aoa/fused.h"
#include "loaders/aoa/macros.h"

namespace lockstep::aoa {
namespace {

// A box of a left tensor, and where the right side holds it.
struct Trace {
  Piece back;            // with no casts
  const Piece* forward;  // the way there

  const std::string& stored_type() const { return back.source->second.dtype; }
  bool rounded() const {
    const std::optional<Float> original = ParseFloat(forward->source->second.dtype);
    return std::ranges::any_of(forward->casts, [&](Float to) { return IsDowncast(original, to); });
  }
  // Empty if nothing says what it was.
  std::string original_type() const {
    if (forward->casts.empty()) return stored_type();
    const std::string& known = forward->source->second.dtype;
    return known.empty() && forward->declared ? StoredName(*forward->declared) : known;
  }
};

Trace TurnAround(const Piece& forward, const Entry& holder) {
  Piece back{&holder, forward.axes};
  for (int64_t i = 0; i < std::ssize(forward.axes); ++i) {
    const Piece::Axis& axis = forward.axes[i];
    back.axes[axis.source_axis] = {axis.source_origin, axis.extent, i, axis.origin};
  }
  return {std::move(back), &forward};
}

bool Overlap(const Piece& a, const Piece& b) {
  return std::ranges::equal(a.axes, b.axes, [](const Piece::Axis& x, const Piece::Axis& y) {
    return x.origin < y.end() && y.origin < x.end();
  });
}

// The part of `piece` that lies within `box`, as a tensor of its own.
View Within(Piece piece, const Piece& box) {
  View view{piece.source->second.dtype};
  for (size_t i = 0; i < box.axes.size(); ++i) {
    piece.Clip(i, box.axes[i].origin, box.axes[i].end());
    piece.axes[i].origin = 0;
    view.shape.push_back(piece.axes[i].extent);
  }
  view.pieces.push_back(std::move(piece));
  return view;
}

// Appends the parts of `piece` that lie outside `box`.
void Subtract(Piece piece, const Piece& box, std::vector<Piece>& rest) {
  if (!Overlap(piece, box)) return rest.push_back(std::move(piece));
  for (size_t i = 0; i < box.axes.size(); ++i) {
    if (Piece below = piece; below.Clip(i, 0, box.axes[i].origin)) rest.push_back(below);
    if (Piece above = piece; above.Clip(i, box.axes[i].end(), INT64_MAX)) rest.push_back(above);
    piece.Clip(i, box.axes[i].origin, box.axes[i].end());
  }
}

class Inverter {
 public:
  explicit Inverter(bool whole) : whole_(whole) {}

  absl::StatusOr<Plan> Run(const Plan& forward, const TensorMap& left, const TensorMap& right) && {
    LS_RETURN_IF_ERROR(CheckShapes(forward, right, "the checkpoint"));
    plan_.idle = forward.idle;
    for (const auto& [name, output] : forward.outputs) {
      const auto holder = right.find(name);
      for (const Piece& piece : output.view.pieces) {
        if (holder == right.end()) {
          homes_[piece.source].absent = &name;
        } else {
          homes_[piece.source].traces.push_back(TurnAround(piece, *holder));
        }
      }
    }
    for (const Entry& entry : left) LS_RETURN_IF_ERROR(Restore(entry));
    for (const Entry& entry : right) {
      if (forward.outputs.contains(entry.first)) continue;
      if (forward.added.contains(entry.first)) {
        plan_.losses.Add(entry.first, "dropped, since the mapping adds it");
      } else if (!plan_.outputs.emplace(entry.first, Plan::Output{Whole(entry)}).second) {
        problems_.Add(entry.first, "is there, and is also made from other tensors");
      }
    }
    LS_RETURN_IF_ERROR(problems_.status());
    return std::move(plan_);
  }

 private:
  struct Homes {
    std::vector<Trace> traces;
    const std::string* absent = nullptr;  // a right tensor that would hold some more
  };

  absl::Status Restore(const Entry& entry) {
    const auto& [name, tensor] = entry;
    auto& [traces, absent] = homes_[&entry];
    View view = Whole(entry);
    if (view.pieces.empty()) {
      if (view.dtype.empty()) view.dtype = "F32";
      plan_.outputs[name].view = std::move(view);
      return absl::OkStatus();
    }
    if (traces.empty() && (absent == nullptr || !whole_)) {
      if (whole_) plan_.losses.Add(name, "cannot be restored, since the mapping drops it");
      return absl::OkStatus();
    }
    int64_t missing = view.pieces[0].size();
    std::ranges::stable_partition(traces, [](const Trace& trace) { return !trace.rounded(); });
    LS_ASSIGN_OR_RETURN(const std::vector<Trace> cover, Cover(name, traces));
    for (const Trace& trace : cover) missing -= trace.back.size();
    if (missing > 0 && absent != nullptr) {
      problems_.Add(*absent, "missing");
    } else if (missing > 0) {
      problems_.Add(name, "cannot be restored, since the mapping drops a part of it");
    } else {
      plan_.outputs[name].view = Assemble(entry, cover);
    }
    return absl::OkStatus();
  }

  // Takes each element from the first trace that has it. The others must agree with that one.
  absl::StatusOr<std::vector<Trace>> Cover(const std::string& name,
                                           const std::vector<Trace>& traces) {
    std::vector<Trace> cover;
    for (const Trace& trace : traces) {
      std::vector<Piece> fresh = {trace.back};
      LS_RETURN_IF_ERROR(budget_.Visit(std::ssize(cover)));
      for (const Trace& earlier : cover) {
        if (!Overlap(trace.back, earlier.back)) continue;
        Compare(name, earlier, trace);
        std::vector<Piece> rest;
        for (const Piece& piece : fresh) Subtract(piece, earlier.back, rest);
        fresh.swap(rest);
        LS_RETURN_IF_ERROR(
            budget_.Keep((4 + std::ssize(fresh)) * (1 + trace.back.axes.size() / 4)));
      }
      for (Piece& piece : fresh) cover.push_back({std::move(piece), trace.forward});
    }
    return cover;
  }

  void Compare(const std::string& name, const Trace& taken, const Trace& other) {
    if (taken.stored_type() == other.stored_type() &&
        taken.forward->casts == other.forward->casts) {
      plan_.copies.push_back({Within(taken.back, other.back), Within(other.back, taken.back)});
    } else if (!whole_ || !taken.rounded()) {  // A name has one report, and rounding matters more.
      plan_.losses.Add(name, "has copies of different types, which are not compared");
    }
  }

  View Assemble(const Entry& entry, const std::vector<Trace>& cover) {
    const std::string& name = entry.first;
    View view{.shape = entry.second.shape};
    for (const Trace& trace : cover) {
      std::string type = trace.original_type();
      if (type.empty()) {
        type = trace.stored_type();
        if (whole_) plan_.losses.Add(name, "stays " + type + ", since nothing gives its old type");
      } else if (trace.rounded() && whole_) {
        plan_.losses.Add(name, "was rounded to " + trace.stored_type() + ", which is not undone");
      }
      view.dtype = view.dtype.empty() || view.dtype == type ? type : "F32";
    }
    for (const Trace& trace : cover) {
      Piece& piece = view.pieces.emplace_back(trace.back);
      if (trace.stored_type() == view.dtype) continue;
      const std::optional<Float> from = ParseFloat(trace.stored_type());
      const std::optional<Float> to = ParseFloat(view.dtype);
      if (!from || !to) {
        problems_.Add(piece.source->first, "its type cannot be cast to " + view.dtype);
        continue;
      }
      piece.casts = {*to};
      if (IsDowncast(from, *to) && !whole_) {
        plan_.losses.Add(name, "rounded from " + trace.stored_type() + " to " + view.dtype);
      }
    }
    if (ElementBytes(view.dtype) == 0 && view != Whole(*view.pieces[0].source)) {
      problems_.Add(name, "has a packed type, which can only be renamed");
    }
    return view;
  }

  const bool whole_;
  Budget budget_;
  std::map<const Entry*, Homes> homes_;
  TensorProblems problems_;
  Plan plan_;
};

// The inputs of a step, from its results.
absl::StatusOr<std::vector<StoredTensor>> InputsOf(const Step& step,
                                                   const std::vector<StoredTensor>& results) {
  const Statement& statement = *step.statement;
  StoredTensor first{results[0].dtype, results[0].shape};
  const auto misfit = [&] {
    return statement.Error(
        step.right[0].written->place,
        absl::StrFormat("%s is %s, which this statement cannot have made",
                        Quoted(step.right[0].name), Described(results[0].dtype, results[0].shape)));
  };
  if (step.left.size() == 1 && results.size() == 1) {
    if (statement.dst_dtype) first.dtype.clear();
    if (!statement.permute) return std::vector{first};
    const size_t rank = first.shape.size();
    const Shape order = statement.permute->empty() ? ReversedAxes(rank) : *statement.permute;
    if (order.size() != rank) return misfit();
    for (size_t i = 0; i < rank; ++i) first.shape[order[i]] = results[0].shape[i];
    return std::vector{first};
  }
  const size_t axis = *statement.axis;
  if (axis >= first.shape.size()) return misfit();
  const size_t parts = std::max(step.left.size(), results.size());
  LS_ASSIGN_OR_RETURN(const Interleaving layout, InterleavingOf(statement, parts, 1));
  if (step.left.size() == 1) {
    double size = static_cast<double>(layout.total_units()) / layout.units[0];
    for (const int64_t extent : first.shape) size *= std::max<double>(extent, 1);
    if (size > kMostElements || first.shape[axis] % layout.units[0] != 0) return misfit();
    first.shape[axis] = first.shape[axis] / layout.units[0] * layout.total_units();
    return std::vector{first};
  }
  if (statement.fusion == Fusion::kNone) {
    return statement.Error(
        absl::StrFormat("nothing says where to cut %s, %s; give the left side's sizes with --like",
                        Quoted(step.right[0].name), Described(first.dtype, first.shape)));
  }
  if (first.shape[axis] % layout.total_units() != 0) return misfit();
  std::vector<StoredTensor> inputs(parts, first);
  for (size_t p = 0; p < parts; ++p) {
    inputs[p].shape[axis] = first.shape[axis] / layout.total_units() * layout.units[p];
  }
  return inputs;
}

}  // namespace

absl::StatusOr<Plan> Invert(const Plan& forward, const TensorMap& left, const TensorMap& right,
                            bool whole) {
  return Inverter(whole).Run(forward, left, right);
}

absl::StatusOr<TensorMap> InferLeftSide(const Program& program, const TensorMap& right) {
  Budget budget;
  LS_ASSIGN_OR_RETURN(const Expansion expansion, Expand(program, {.right = &right}, budget));
  TensorMap tensors = right;
  std::map<std::string, const Statement*> writers;
  for (auto step = expansion.steps.rbegin(); step != expansion.steps.rend(); ++step) {
    const Statement& statement = *step->statement;
    std::vector<StoredTensor> results;
    for (const Operand& operand : step->right) {
      if (auto result = tensors.extract(operand.name)) {
        results.push_back(std::move(result.mapped()));
        writers[operand.name] = &statement;
      } else if (!step->left.empty()) {
        const auto later = writers.find(operand.name);
        return statement.Error(
            operand.written->place,
            later == writers.end()
                ? absl::StrCat("there is no tensor ", Quoted(operand.name))
                : absl::StrFormat("%s also makes %s; say which did with --like",
                                  later->second->arrow.Where(), Quoted(operand.name)));
      }
    }
    if (step->left.empty() || step->right.empty()) continue;
    LS_ASSIGN_OR_RETURN(std::vector<StoredTensor> inputs, InputsOf(*step, results));
    for (size_t i = 0; i < inputs.size(); ++i) {
      if (step->left[i].written->transposed) std::ranges::reverse(inputs[i].shape);
      tensors.try_emplace(step->left[i].name, std::move(inputs[i]));
    }
  }
  return tensors;
}

}  // namespace lockstep::aoa
