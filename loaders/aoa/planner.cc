#include "loaders/aoa/planner.h"

#include <algorithm>

#include "loaders/aoa/fused.h"
#include "loaders/aoa/macros.h"

namespace lockstep::aoa {
namespace {

std::string Described(const Operand& operand, const View& view) {
  return absl::StrCat(Quoted(operand.name), operand.written->transposed ? "^T" : "", " is ",
                      aoa::Described(view.dtype, view.shape));
}

// The values of one step.
class Evaluator {
 public:
  Evaluator(const Step& step, Budget& budget)
      : step_(step), statement_(*step.statement), budget_(budget) {}

  absl::StatusOr<std::vector<View>> Run(std::span<const View* const> stored) {
    std::vector<View> views;
    for (size_t i = 0; i < stored.size(); ++i) {
      LS_RETURN_IF_ERROR(Located(budget_.Keep(CostOf(*stored[i]))));
      View& view = views.emplace_back(*stored[i]);
      const bool transposed = step_.left[i].written->transposed;
      if (transposed) view = Permute(std::move(view), ReversedAxes(stored[i]->shape.size()));
      if ((transposed || statement_.axis || statement_.permute) && !view.dtype.empty() &&
          ElementBytes(view.dtype) == 0) {
        return Refuse(i, view, "a packed type, which can only be renamed");
      }
    }
    for (size_t i = 0; i < views.size() && statement_.axis; ++i) {
      if (axis() < views[i].shape.size()) continue;
      return Refuse(i, views[i], absl::StrCat("which has no axis ", axis()));
    }
    const bool one_to_one = views.size() == 1 && step_.right.size() == 1;
    if (one_to_one && statement_.fusion == Fusion::kNone) {
      LS_RETURN_IF_ERROR(PermuteAndCast(views[0]));
      return views;
    }
    if (views.size() == 1) {
      LS_ASSIGN_OR_RETURN(views, Split(views[0]));
    }
    if (step_.right.size() > 1) return views;
    LS_ASSIGN_OR_RETURN(View joined, Join(views));
    return std::vector{std::move(joined)};
  }

 private:
  size_t axis() const { return *statement_.axis; }

  absl::Status Located(const absl::Status& status) const {
    return status.ok() ? status : statement_.Error(std::string(status.message()));
  }

  absl::Status Refuse(size_t input, const View& view, const std::string& problem) const {
    const Operand& operand = step_.left[std::min(input, step_.left.size() - 1)];
    return statement_.Error(operand.written->place,
                            absl::StrCat(Described(operand, view), ", ", problem));
  }

  absl::Status PermuteAndCast(View& view) const {
    if (statement_.permute) {
      const size_t rank = view.shape.size();
      const Shape order = statement_.permute->empty() ? ReversedAxes(rank) : *statement_.permute;
      if (order.size() != rank) {
        return Refuse(0, view, absl::StrCat("but permute has ", order.size(), " axes"));
      }
      view = Permute(std::move(view), order);
    }
    if (!statement_.dst_dtype || view.dtype == StoredName(*statement_.dst_dtype)) {
      return absl::OkStatus();
    }
    if (!view.dtype.empty() && !ParseFloat(view.dtype)) {
      return Refuse(0, view, "and only F16, BF16 and F32 can be cast");
    }
    for (Piece& piece : view.pieces) {
      if (piece.casts.empty()) piece.declared = statement_.src_dtype;
      piece.casts.push_back(*statement_.dst_dtype);
    }
    view.dtype = StoredName(*statement_.dst_dtype);
    return absl::OkStatus();
  }

  View Empty(const View& like) const {
    View view{like.dtype, like.shape};
    view.shape[axis()] = 0;
    return view;
  }

  absl::Status Move(const View& from, int64_t begin, int64_t extent, View& to) {
    LS_RETURN_IF_ERROR(Located(budget_.Visit(16 + std::ssize(from.pieces))));
    const View slice = Slice(from, axis(), begin, extent);
    Append(to, slice, axis());
    return Located(budget_.Keep(CostOf(slice)));
  }

  absl::StatusOr<std::vector<View>> Split(const View& whole) {
    LS_ASSIGN_OR_RETURN(const Interleaving layout,
                        InterleavingOf(statement_, step_.right.size(), statement_.src_degree));
    const int64_t units = layout.total_units();
    if (whole.shape[axis()] % units != 0) {
      return Refuse(
          0, whole,
          absl::StrFormat("whose axis %d does not cut into %d equal parts", axis(), units));
    }
    std::vector<View> parts(layout.units.size(), Empty(whole));
    int64_t at = 0;
    for (int64_t round = 0; round < layout.rounds; ++round) {
      for (size_t p = 0; p < parts.size(); ++p) {
        const int64_t extent = whole.shape[axis()] / units * (layout.units[p] / layout.rounds);
        LS_RETURN_IF_ERROR(Move(whole, at, extent, parts[p]));
        at += extent;
      }
    }
    return parts;
  }

  absl::StatusOr<View> Join(const std::vector<View>& parts) {
    LS_ASSIGN_OR_RETURN(const Interleaving layout,
                        InterleavingOf(statement_, parts.size(), statement_.dst_degree));
    View whole = Empty(parts[0]);
    double elements = 0;
    for (size_t p = 0; p < parts.size(); ++p) {
      const View& part = parts[p];
      if (whole.dtype.empty()) whole.dtype = part.dtype;
      if (Empty(part).shape != whole.shape || (!part.dtype.empty() && part.dtype != whole.dtype)) {
        return Refuse(p, part,
                      absl::StrFormat("but %s; they may differ only on axis %d",
                                      Described(step_.left[0], parts[0]), axis()));
      }
      if (part.shape[axis()] % layout.units[p] != 0) {
        return Refuse(p, part,
                      absl::StrFormat("whose axis %d does not cut into %d equal parts", axis(),
                                      layout.units[p]));
      }
      double size = 1;
      for (const int64_t extent : part.shape) size *= std::max<double>(extent, 1);
      elements += size;
      if (elements > kMostElements) return Refuse(p, part, "and the result is too large");
    }
    for (int64_t round = 0; round < layout.rounds; ++round) {
      for (const View& part : parts) {
        const int64_t extent = part.shape[axis()] / layout.rounds;
        LS_RETURN_IF_ERROR(Move(part, round * extent, extent, whole));
      }
    }
    return whole;
  }

  const Step& step_;
  const Statement& statement_;
  Budget& budget_;
};

// Keeps what each name stands for, from step to step.
class Planner {
 public:
  Planner(const Program& program, const TensorMap& sources, const PlanOptions& options)
      : program_(program), sources_(sources), options_(options) {
    for (const Entry& entry : sources) bindings_[entry.first].output.view = Whole(entry);
  }

  absl::StatusOr<Plan> Run() && {
    const Sides sides{&sources_, options_.destination, options_.partial,
                      options_.partial_destination, options_.may_be_absent};
    LS_ASSIGN_OR_RETURN(Expansion expansion, Expand(program_, sides, budget_));
    plan_.idle = std::move(expansion.idle);
    for (const Step& step : expansion.steps) LS_RETURN_IF_ERROR(Run(step));
    LS_RETURN_IF_ERROR(CollectOutputs());
    ReportLosses();
    return std::move(plan_);
  }

 private:
  struct Binding {
    Plan::Output output;
    bool read = false;
    bool removed = false;

    bool is_source() const { return output.statement == nullptr; }
  };

  absl::Status Run(const Step& step) {
    if (step.left.empty() || step.right.empty()) {
      for (const Operand& operand : step.right) plan_.added.insert(operand.name);
      for (const Operand& operand : step.left) {
        const auto binding = bindings_.find(operand.name);
        if (binding != bindings_.end()) binding->second.removed = true;
      }
      return absl::OkStatus();
    }
    std::vector<const View*> inputs;
    const Operand* missing = nullptr;
    for (const Operand& operand : step.left) {
      if (const auto binding = bindings_.find(operand.name); binding != bindings_.end()) {
        inputs.push_back(&binding->second.output.view);
        binding->second.read = true;
      } else if (missing == nullptr) {
        missing = &operand;
      }
    }
    if (missing != nullptr) return PassOver(step, *missing, !inputs.empty());

    LS_ASSIGN_OR_RETURN(std::vector<View> results, Evaluator(step, budget_).Run(inputs));
    for (size_t i = 0; i < results.size(); ++i) {
      const Operand& operand = step.right[i];
      bindings_[operand.name] = {{std::move(results[i]), step.statement, operand.written->place}};
    }
    return absl::OkStatus();
  }

  absl::Status PassOver(const Step& step, const Operand& missing, bool has_others) {
    const auto& optional = options_.may_be_absent;
    const bool excused = options_.partial || skipped_.contains(missing.name) ||
                         (optional && (optional(missing.name) ||
                                       std::ranges::all_of(step.right, optional, &Operand::name)));
    if (has_others || !excused) {
      return step.statement->Error(
          missing.written->place,
          absl::StrCat("there is no tensor ", Quoted(missing.name),
                       has_others ? ", though other inputs of the statement are there" : ""));
    }
    for (const Operand& operand : step.right) {
      skipped_.insert(operand.name);
      // The name has passed to the absent result, and later steps must not see its old value.
      const auto old = bindings_.find(operand.name);
      if (old != bindings_.end() && old->second.read) bindings_.erase(old);
    }
    return absl::OkStatus();
  }

  absl::Status CollectOutputs() {
    const Writers writers(program_);
    for (auto& [name, binding] : bindings_) {
      if (binding.removed || (IsScratch(name) && !binding.is_source())) continue;
      const bool wanted = options_.destination != nullptr && options_.destination->contains(name);
      if (binding.read && !wanted) continue;
      if (binding.is_source()) {
        if (plan_.added.contains(name)) continue;
        LS_ASSIGN_OR_RETURN(const Statement* writer, writers.Of(name, budget_));
        // In a whole checkpoint, that statement would have given the name another value.
        if (writer != nullptr && binding.read && options_.partial) continue;
        if (writer != nullptr) {
          plan_.losses.Add(name, absl::StrCat("passes unchanged, though ", writer->arrow.Where(),
                                              " makes that name from a tensor that is absent"));
        }
      }
      plan_.outputs.emplace(name, std::move(binding.output));
    }
    return absl::OkStatus();
  }

  void ReportLosses() {
    std::map<const Entry*, double> used;
    for (const auto& [name, output] : plan_.outputs) {
      for (const Piece& piece : output.view.pieces) {
        used[piece.source] += static_cast<double>(piece.size());
        const std::string& stored = piece.source->second.dtype;
        for (const Float type : piece.casts) {
          if (!IsDowncast(ParseFloat(stored), type)) continue;
          plan_.losses.Add(piece.source->first,
                           absl::StrCat("rounded from ", stored, " to ", StoredName(type)));
        }
      }
    }
    for (const Entry& entry : sources_) {
      const View whole = Whole(entry);
      if (whole.pieces.empty() || used[&entry] >= static_cast<double>(whole.pieces[0].size())) {
        continue;
      }
      plan_.losses.Add(entry.first, used[&entry] > 0 ? "partly dropped" : "dropped");
    }
  }

  const Program& program_;
  const TensorMap& sources_;
  const PlanOptions& options_;
  Budget budget_;
  std::map<std::string, Binding> bindings_;
  std::set<std::string> skipped_;  // the results of steps that were passed over
  Plan plan_;
};

}  // namespace

absl::StatusOr<Plan> PlanForward(const Program& program, const TensorMap& sources,
                                 const PlanOptions& options) {
  return Planner(program, sources, options).Run();
}

absl::Status CheckShapes(const Plan& plan, const TensorMap& tensors, const char* owner) {
  absl::Status first;
  TensorProblems others;
  for (const auto& [name, output] : plan.outputs) {
    const auto tensor = tensors.find(name);
    if (tensor == tensors.end() || tensor->second.shape == output.view.shape) continue;
    const std::string problem =
        absl::StrFormat("the mapping gives %s, but %s has %s", Described("", output.view.shape),
                        owner, Described("", tensor->second.shape));
    if (first.ok() && output.statement != nullptr) {
      first = output.statement->Error(output.place, absl::StrCat(Quoted(name), ": ", problem));
    } else {
      others.Add(name, problem);
    }
  }
  const absl::Status rest = others.status();
  if (first.ok() || rest.ok()) return first.ok() ? rest : first;
  return Invalid("%s; %s", first.message(), rest.message());
}

}  // namespace lockstep::aoa
