// The filters that go through the items of a list, a dict or a string.

#include <algorithm>
#include <numeric>
#include <optional>
#include <vector>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_split.h"
#include "base/status.h"
#include "loaders/chat/jinja/builtin.h"
#include "loaders/chat/jinja/compare.h"
#include "loaders/chat/jinja/containers.h"
#include "loaders/chat/jinja/format.h"
#include "loaders/chat/jinja/lookup.h"
#include "loaders/chat/jinja/loop.h"

namespace lockstep::jinja {
namespace {

// A filter's `attribute` argument, such as "function.name" or 0. None is the item itself.
class AttributePath {
 public:
  AttributePath(const Value& attribute, Sandbox& sandbox) : keys_(sandbox), sandbox_(sandbox) {
    if (attribute.is(Value::kNone)) return;
    if (!attribute.is_string()) {
      keys_.Add(attribute);
      return;
    }
    sandbox.StepToScan(attribute.text().size());
    if (attribute.characters() != std::ssize(attribute.text())) {
      sandbox.Refuse("a filter's attribute that is not ASCII");  // It may hold other digits.
    }
    for (const auto piece : absl::StrSplit(attribute.object<Text>().bytes(), '.')) {
      const std::string part(piece);
      int64_t index = 0;
      const bool is_index =
          std::ranges::all_of(part, absl::ascii_isdigit) && absl::SimpleAtoi(part, &index);
      if (!keys_.Add(is_index ? Value::Int(index) : Value::String(part, sandbox))) break;
    }
  }

  Value Of(Value item, const Value& otherwise = Value::None()) const {
    for (const Value& key : keys_.items()) {
      if (!sandbox_.Step()) break;
      item = GetItem(item, key, sandbox_);
      if (item.is(Value::kUndefined) && !otherwise.is(Value::kNone)) item = otherwise;
    }
    return item;
  }

 private:
  List keys_;
  Sandbox& sandbox_;
};

Value CaseKey(const Value& key, const Value& case_sensitive, Sandbox& sandbox) {
  return key.is_string() && !case_sensitive.IsTrue() ? CallMethod(key, "lower", {}, sandbox) : key;
}

// A stable sort by `key_of(item)`.
Value SortedBy(const Value& all, bool reverse, const auto& key_of, Sandbox& sandbox) {
  List keys(sandbox);
  for (const Value& item : all.items()) {
    if (!keys.Add(key_of(item))) return {};
  }
  std::vector<size_t> order(keys.items().size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(order, [&](size_t a, size_t b) {
    return std::is_lt(Order(keys.items()[reverse ? b : a], keys.items()[reverse ? a : b], sandbox));
  });
  Builder<List> sorted(sandbox);
  for (const size_t place : order) sorted->Add(all.items()[place]);
  return sorted.Finish(Value::kList);
}

Value SortFilter(const Call& call) {
  Sandbox& sandbox = call.sandbox;
  if (call[2].text().find(',') != std::string_view::npos) {
    sandbox.Refuse("`sort` by several attributes");
  }
  const AttributePath path(call[2], sandbox);
  // Jinja2 wraps each key in a list, so equal keys need no order.
  const auto key_of = [&](const Value& item) {
    const Value key[] = {CaseKey(path.Of(item), call[1], sandbox)};
    return MakeList(key, sandbox);
  };
  return SortedBy(Iterate(call.subject, sandbox), call.Integer(0) != 0, key_of, sandbox);
}

Value DictSortFilter(const Call& call) {
  Sandbox& sandbox = call.sandbox;
  if (!call.subject.is(Value::kDict)) return FailType(call.subject, "a dict to sort", sandbox);
  const std::string_view by = call.String(1);
  if (by != "key" && by != "value") sandbox.Fail("`dictsort` sorts by \"key\" or by \"value\"");
  const auto key_of = [&](const Value& pair) {
    return CaseKey(by == "key" ? pair.items().front() : pair.items().back(), call[0], sandbox);
  };
  const Value pairs = Pairs(call.subject, Value::kList, sandbox);
  return SortedBy(pairs, call.Integer(2) != 0, key_of, sandbox);
}

template <bool kLargest>
Value ExtremeFilter(const Call& call) {
  Sandbox& sandbox = call.sandbox;
  const AttributePath path(call[1], sandbox);
  const Value all = Iterate(call.subject, sandbox);
  Value best, best_key;
  for (const Value& item : all.items()) {
    if (!sandbox.ok()) break;
    Value key = CaseKey(path.Of(item), call[0], sandbox);
    if (&item == all.items().data() ||
        std::is_lt(kLargest ? Order(best_key, key, sandbox) : Order(key, best_key, sandbox))) {
      best = item;
      best_key = std::move(key);
    }
  }
  return best;
}

Value UniqueFilter(const Call& call) {
  Sandbox& sandbox = call.sandbox;
  const AttributePath path(call[1], sandbox);
  const Value all = Iterate(call.subject, sandbox);
  Dict strings(sandbox);
  Builder<List> unique(sandbox);
  Builder<List> others(sandbox);
  for (const Value& item : all.items()) {
    const Value key = CaseKey(path.Of(item), call[0], sandbox);
    if (!CheckHashable(key, sandbox)) break;
    if (key.is_string()) {
      if (strings.Find(key) != nullptr) continue;
      strings.Set(key, Value::None());
    } else {
      const auto matches = [&](const Value& other) { return Equal(other, key, sandbox); };
      if (std::ranges::any_of(others->items(), matches)) continue;
      others->Add(key);
    }
    unique->Add(item);
  }
  return unique.Finish(Value::kGenerator);
}

// Another filter or a test, which the positional argument at `place` names. It gets the arguments
// that follow.
class NamedBuiltin {
 public:
  NamedBuiltin(const Call& call, size_t place, bool is_test) : sandbox_(call.sandbox) {
    const std::string_view name = call.String(place);
    builtin_ = is_test ? FindBuiltin(Tests(), name) : FindFilter(name);
    // A variadic filter could name yet another, to any depth.
    if (builtin_ == nullptr || builtin_->variadic) {
      sandbox_.Refuse("%s%s", is_test ? "the test " : "mapping the filter ", Quoted(name));
    }
    const std::vector<Value>& all = call.arguments.positional;
    arguments_ = {{all.begin() + static_cast<ptrdiff_t>(place) + 1, all.end()},
                  call.arguments.named};
  }

  Value Apply(const Value& item) const {
    return sandbox_.ok() ? builtin_->Invoke(item, arguments_, sandbox_) : Value();
  }

 private:
  Sandbox& sandbox_;
  const Builtin* builtin_ = nullptr;
  Arguments arguments_;
};

// `visit` gets each item, and the list that becomes the generator.
Value Generate(const Call& call, const auto& visit) {
  const Value all = Iterate(call.subject, call.sandbox);
  Builder<List> results(call.sandbox);
  for (const Value& item : all.items()) {
    if (!call.sandbox.Step()) break;
    visit(item, *results);
  }
  return results.Finish(Value::kGenerator);
}

Value MapFilter(const Call& call) {
  Sandbox& sandbox = call.sandbox;
  if (!call.subject.IsTrue()) return MakeList({}, sandbox, Value::kGenerator);
  if (!call.arguments.positional.empty()) {
    const NamedBuiltin filter(call, 0, /*is_test=*/false);
    return Generate(call, [&](const Value& item, List& out) { out.Add(filter.Apply(item)); });
  }
  const auto map_attribute = [](const Call& bound) {
    const AttributePath path(bound[0], bound.sandbox);
    return Generate(bound, [&](const Value& item, List& out) { out.Add(path.Of(item, bound[1])); });
  };
  const Builtin by_attribute{"map", map_attribute, {{"attribute"}, {"default", Value::None()}}};
  return by_attribute.Invoke(call.subject, call.arguments, sandbox);
}

template <bool kKeeps, bool kByAttribute>
Value SelectFilter(const Call& call) {
  Sandbox& sandbox = call.sandbox;
  if (!call.subject.IsTrue()) return MakeList({}, sandbox, Value::kGenerator);
  const size_t given = call.arguments.positional.size(), test_place = kByAttribute ? 1 : 0;
  if (given < test_place) {
    sandbox.Fail("`selectattr` and `rejectattr` need the name of an attribute");
    return {};
  }
  const AttributePath path(kByAttribute ? call[0] : Value::None(), sandbox);
  std::optional<NamedBuiltin> test;
  if (given > test_place) test.emplace(call, test_place, /*is_test=*/true);
  return Generate(call, [&](const Value& item, List& out) {
    const Value subject = path.Of(item);
    if ((test ? test->Apply(subject) : subject).IsTrue() == kKeeps) out.Add(item);
  });
}

Value ItemsFilter(const Call& call) {
  if (!call.subject.is(Value::kDict) && !call.subject.is(Value::kUndefined)) {
    return FailType(call.subject, "a dict for `items`", call.sandbox);
  }
  return Pairs(call.subject, Value::kGenerator, call.sandbox);
}

Value JoinFilter(const Call& call) {
  Sandbox& sandbox = call.sandbox;
  const Value separator = Str(call[0], sandbox);
  const AttributePath path(call[1], sandbox);
  const Value all = Iterate(call.subject, sandbox);
  Builder<Text> text(sandbox);
  for (const Value& item : all.items()) {
    if (!sandbox.Step()) break;
    if (&item != all.items().data()) text->Append(separator);
    AppendStr(path.Of(item), *text, sandbox);
  }
  return text.Finish(Value::kString);
}

Value LengthFilter(const Call& call) {
  const Value& value = call.subject;
  if (value.is_string() || value.is(Value::kUndefined)) return Value::Int(value.characters());
  if (value.is_indexed() || value.is(Value::kView)) return Value::Int(std::ssize(value.items()));
  if (value.is(Value::kDict)) return Value::Int(std::ssize(value.entries()));
  if (value.is(Value::kLoop)) return Value::Int(value.object<Loop>().Length());
  return FailType(value, "something that has a length", call.sandbox);
}

Value ListFilter(const Call& call) { return Iterate(call.subject, call.sandbox).As(Value::kList); }

Value FirstFilter(const Call& call) {
  const Value& value = call.subject;
  const Value all =
      value.is_string() ? value.As(Value::kString) : Iterate(value, call.sandbox).As(Value::kList);
  return GetItem(all, Value::Int(0), call.sandbox);
}

Value LastFilter(const Call& call) {
  const Value& value = call.subject;
  if (value.is(Value::kGenerator)) return FailType(value, "a list for `last`", call.sandbox);
  const Value all = value.is_string() ? value : Iterate(value, call.sandbox).As(Value::kList);
  return GetItem(all, Value::Int(-1), call.sandbox);
}

Value ReverseFilter(const Call& call) {
  const Value& value = call.subject;
  const Value all = value.is_string() ? value : Iterate(value, call.sandbox).As(Value::kList);
  Value reversed = GetSlice(all, Value::None(), Value::None(), Value::Int(-1), call.sandbox);
  // Python reverses what it can lazily, and makes a list of the rest.
  const bool lazy = reversed.is(Value::kList) && !value.is(Value::kGenerator);
  return lazy ? reversed.As(Value::kGenerator) : reversed;
}

}  // namespace

const Builtins& SequenceFilters() {
  const Value no = Value::Bool(false), none = Value::None();
  static const auto* const table = new Builtins{
      {"count", LengthFilter},
      {"dictsort",
       DictSortFilter,
       {{"case_sensitive", no}, {"by", Value::Constant("key")}, {"reverse", no}}},
      {"first", FirstFilter},
      {"items", ItemsFilter},
      {"join", JoinFilter, {{"d", Value::Constant("")}, {"attribute", none}}},
      {"last", LastFilter},
      {"length", LengthFilter},
      {"list", ListFilter},
      {.name = "map", .function = MapFilter, .variadic = true},
      {"max", ExtremeFilter<true>, {{"case_sensitive", no}, {"attribute", none}}},
      {"min", ExtremeFilter<false>, {{"case_sensitive", no}, {"attribute", none}}},
      {.name = "reject", .function = SelectFilter<false, false>, .variadic = true},
      {.name = "rejectattr", .function = SelectFilter<false, true>, .variadic = true},
      {"reverse", ReverseFilter},
      {.name = "select", .function = SelectFilter<true, false>, .variadic = true},
      {.name = "selectattr", .function = SelectFilter<true, true>, .variadic = true},
      {"sort", SortFilter, {{"reverse", no}, {"case_sensitive", no}, {"attribute", none}}},
      {"unique", UniqueFilter, {{"case_sensitive", no}, {"attribute", none}}},
  };
  return *table;
}

}  // namespace lockstep::jinja
