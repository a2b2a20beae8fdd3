// What ranks say to one another. They have checked that they are one build, so values go as they
// lie in memory.
#pragma once

#include <cstring>
#include <ranges>
#include <string>
#include <tuple>
#include <type_traits>

#include "absl/status/status.h"

namespace lockstep {

template <typename T>
concept HasFields = requires(T value) { T::Fields(value, [](auto&...) {}); };

// It holds plain values, strings, vectors, pairs and tuples, and structs that list their fields:
//   static void Fields(auto& self, const auto& visit) { visit(self.first, self.second); }
class Message {
 public:
  explicit Message(std::string bytes = "") : bytes_(std::move(bytes)) {}

  template <typename... Values>
  static std::string Of(const Values&... values) {
    Message message;
    (message.Put(values), ...);
    return std::move(message.bytes_);
  }

  template <typename... Values>
  absl::Status Take(Values&&... values) {
    return (Get(values) && ...) ? absl::OkStatus()
                                : absl::InternalError("a rank's message is short");
  }

 private:
  template <typename T>
  static constexpr bool kIsList = requires(T list) { list.resize(0); };
  template <typename T>
  static constexpr bool kIsTuple =
      !std::ranges::range<T> && requires { std::tuple_size<T>::value; };
  template <typename T>
  static constexpr bool kIsPlain = !kIsTuple<T> && !HasFields<T> && std::is_trivially_copyable_v<T>;

  template <typename T>
  void Put(const T& value) {
    if constexpr (HasFields<T>) {
      T::Fields(value, [&](const auto&... fields) { (Put(fields), ...); });
    } else if constexpr (kIsTuple<T>) {
      std::apply([&](const auto&... parts) { (Put(parts), ...); }, value);
    } else if constexpr (!kIsList<T>) {
      static_assert(kIsPlain<T>);
      bytes_.append(reinterpret_cast<const char*>(&value), sizeof(value));
    } else if constexpr (kIsPlain<typename T::value_type>) {
      Put(value.size());
      bytes_.append(reinterpret_cast<const char*>(value.data()), value.size() * sizeof(value[0]));
    } else {
      Put(value.size());
      for (const auto& element : value) Put(element);
    }
  }

  template <typename T>
  bool Get(T& value) {
    if constexpr (HasFields<T>) {
      bool whole = true;
      T::Fields(value, [&](auto&... fields) { whole = whole && (Get(fields) && ...); });
      return whole;
    } else if constexpr (kIsTuple<T>) {
      return std::apply([&](auto&... parts) { return (Get(parts) && ...); }, value);
    } else if constexpr (!kIsList<T>) {
      return Copy(&value, sizeof(value));
    } else {
      size_t size = 0;
      if (!Get(size) || size > bytes_.size() - taken_) return false;
      value.resize(size);
      if constexpr (kIsPlain<typename T::value_type>) {
        return Copy(value.data(), size * sizeof(value[0]));
      }
      for (auto& element : value) {
        if (!Get(element)) return false;
      }
      return true;
    }
  }

  bool Copy(void* to, size_t size) {
    if (size > bytes_.size() - taken_) return false;
    taken_ += bytes_.copy(static_cast<char*>(to), size, taken_);
    return true;
  }

  std::string bytes_;
  size_t taken_ = 0;
};

}  // namespace lockstep
