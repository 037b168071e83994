#include "checkpoint/restore/conversion.hpp"

#include <cstring>

#include "base/floating_point.hpp"
#include "base/shape.hpp"
#include "device/numbers.hpp"

namespace lockstep::detail::inline checkpoint {
namespace {

template <class To, class From>
void convert_elements(void* to, const void* from, std::int64_t count) {
  for (std::int64_t i = 0; i < count; ++i) {
    From value{};
    std::memcpy(&value, advance(from, i * sizeof(From)), sizeof(From));
    const To converted(static_cast<Wide<To>>(widen(value)));
    std::memcpy(advance(to, i * sizeof(To)), &converted, sizeof(To));
  }
}

}  // namespace

void convert_floats(void* to, DType to_type, const void* from, DType from_type,
                    std::int64_t count) {
  const DefaultArithmetic arithmetic;
  with_float_type(to_type, [&]<class To>() {
    with_float_type(from_type, [&]<class From>() { convert_elements<To, From>(to, from, count); });
  });
}

}  // namespace lockstep::detail::inline checkpoint
