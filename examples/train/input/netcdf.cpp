#include "netcdf.hpp"

#include <fmt/format.h>

#include <lockstep/error.hpp>
#include <lockstep/parse.hpp>

#include <algorithm>
#include <cmath>
#include <iterator>
#include <limits>
#include <sstream>
#include <utility>

#include "hdf5_handle.hpp"

namespace train {
namespace {

constexpr double infinity = std::numeric_limits<double>::infinity();

struct Attribute {
  H5T_class_t kind = H5T_NO_CLASS;  ///< H5T_NO_CLASS if there is no such attribute.
  std::string text;
  std::vector<double> numbers;  ///< Also those that a text spells out.
};

Attribute read_attribute(hid_t dataset, const char* key, const std::string& owner) {
  if (H5Aexists(dataset, key) <= 0) return {};
  const std::string name = fmt::format("the attribute {} of {}", key, owner);
  const Handle attribute(H5Aopen(dataset, key, H5P_DEFAULT), name);
  const Handle type(H5Aget_type(*attribute), name);
  const hssize_t count = H5Sget_simple_extent_npoints(*Handle(H5Aget_space(*attribute), name));
  Attribute result{.kind = H5Tget_class(*type)};
  if (count <= 0) return result;
  if (result.kind != H5T_STRING) {
    result.numbers.resize(count);
    checked(H5Aread(*attribute, H5T_NATIVE_DOUBLE, result.numbers.data()), name);
    return result;
  }
  if (H5Tis_variable_str(*type) > 0) {
    std::vector<char*> texts(count);
    checked(H5Aread(*attribute, *type, static_cast<void*>(texts.data())), name);
    if (texts[0] != nullptr) result.text = texts[0];
    std::ranges::for_each(texts, H5free_memory);
  } else {
    result.text.resize(count * H5Tget_size(*type));
    checked(H5Aread(*attribute, *type, result.text.data()), name);
    result.text.resize(std::min(result.text.find('\0'), result.text.size()));
  }
  std::istringstream words(result.text);
  result.numbers.assign(std::istream_iterator<double>(words), {});
  return result;
}

double packing_number(hid_t dataset, const char* key, const std::string& name, double otherwise) {
  const Attribute attribute = read_attribute(dataset, key, name);
  if (attribute.kind == H5T_NO_CLASS) return otherwise;
  if (attribute.numbers.size() != 1 || !std::isfinite(attribute.numbers[0])) {
    throw InputError("{} cannot be unpacked, because its {} is not one finite number", name, key);
  }
  return attribute.numbers[0];
}

bool is_marked_unsigned(hid_t dataset, const std::string& name) {
  const Attribute attribute = read_attribute(dataset, "_Unsigned", name);
  if (attribute.text.empty()) return !attribute.numbers.empty() && attribute.numbers[0] != 0;
  try {
    return lockstep::parse_switch(attribute.text);
  } catch (const lockstep::Error&) {
    throw InputError("{} has _Unsigned = \"{}\", which is neither true nor false", name,
                     attribute.text);
  }
}

/// What netCDF stores for an element that was masked or never written, if there is no _FillValue.
double default_fill(bool is_integer, bool is_signed, int bits) {
  if (!is_integer) return 0x1.ep122;  // 9.97e36
  return is_signed ? 1 - std::ldexp(1, bits - 1) : std::ldexp(1, bits) - 1;
}

bool was_written_by_netcdf(hid_t dataset) {
  return H5Aexists_by_name(dataset, "/", "_NCProperties", H5P_DEFAULT) > 0 ||
         H5Aexists(dataset, "_Netcdf4Coordinates") > 0 || H5Aexists(dataset, "_Netcdf4Dimid") > 0;
}

}  // namespace

NetcdfVariable::NetcdfVariable(hid_t dataset, std::string name, Content content)
    : name_(std::move(name)),
      content_(content),
      scale_(packing_number(dataset, "scale_factor", name_, 1)),
      offset_(packing_number(dataset, "add_offset", name_, 0)) {
  const Handle type(H5Dget_type(dataset), name_);
  is_integer_ = H5Tget_class(*type) == H5T_INTEGER;
  bits_ = static_cast<int>(8 * H5Tget_size(*type));
  const bool is_signed = is_integer_ && H5Tget_sign(*type) == H5T_SGN_2;
  made_unsigned_ = is_signed && is_marked_unsigned(dataset, name_);
  const Handle layout(H5Dget_create_plist(dataset), name_);
  if (double fill = 0; H5Pget_fill_value(*layout, H5T_NATIVE_DOUBLE, &fill) >= 0) fill_ = fill;

  for (const char* key : {"_FillValue", "missing_value"}) {
    for (const double value : stored_numbers(dataset, key)) {
      markers_.push_back({value, value, fmt::format("its {}", key)});
    }
  }
  add_valid_range(dataset);
  if (H5Aexists(dataset, "_FillValue") <= 0) add_default_fill(dataset, is_signed);
}

std::vector<double> NetcdfVariable::stored_numbers(hid_t dataset, const char* attribute) const {
  std::vector<double> numbers = read_attribute(dataset, attribute, name_).numbers;
  for (double& number : numbers) {
    // An f32 variable often has f64 attributes, such as 1e20, which no f32 equals.
    number = !is_integer_ && bits_ == 32 ? static_cast<float>(number) : with_sign(number);
  }
  return numbers;
}

void NetcdfVariable::add_valid_range(hid_t dataset) {
  const auto add_bound = [&](const char* key, std::size_t index, bool is_upper) {
    const std::vector<double> numbers = stored_numbers(dataset, key);
    if (index >= numbers.size()) return;
    double bound = numbers[index];
    // A floating-point bound on packed integers is in the units of the unpacked values.
    if (const Attribute given = read_attribute(dataset, key, name_);
        is_integer_ && packed() && given.kind == H5T_FLOAT) {
      bound = std::round((given.numbers[index] - offset_) / scale_);
      is_upper = is_upper == (scale_ > 0);
    }
    markers_.push_back({is_upper ? std::nextafter(bound, infinity) : -infinity,
                        is_upper ? infinity : std::nextafter(bound, -infinity),
                        fmt::format("beyond its {}", key)});
  };
  add_bound("valid_min", 0, false);
  add_bound("valid_max", 0, true);
  add_bound("valid_range", 0, false);
  add_bound("valid_range", 1, true);
}

void NetcdfVariable::add_default_fill(hid_t dataset, bool is_signed) {
  const double fill = default_fill(is_integer_, is_signed, bits_);
  // In other files the integers are ordinary numbers, as bytes are when netCDF's filling is off.
  if (is_integer_ && fill_ != fill && (bits_ == 8 || !was_written_by_netcdf(dataset))) return;
  // Images use all 256 values of a byte, and `_Unsigned` moves the fill into the middle of the
  // range.
  const bool may_be_data = bits_ == 8 || made_unsigned_;
  markers_.push_back(
      {with_sign(fill), with_sign(fill), "netCDF's default fill value", !may_be_data});
}

double NetcdfVariable::with_sign(double stored) const {
  return made_unsigned_ && stored < 0 ? stored + std::ldexp(1, bits_) : stored;
}

bool NetcdfVariable::needs_doubles() const {
  // A float holds the default fill of floating-point variables exactly.
  const auto is_inexact = [](const Marker& marker) {
    return marker.least != default_fill(false, false, 0);
  };
  const bool is_wide = bits_ > (is_integer_ ? 16 : 32);
  return is_wide && (packed() || made_unsigned_ || std::ranges::any_of(markers_, is_inexact));
}

template <class Stored>
void NetcdfVariable::decode(const std::vector<Stored>& stored, Array& array) const {
  const auto find = [&](double least, double most) {
    return std::ranges::find_if(stored, [&](double number) {
      return with_sign(number) >= least && with_sign(number) <= most;
    });
  };
  for (const auto& [least, most, reason, certain] : markers_) {
    const auto found = find(least, most);
    if (found == stored.end()) continue;
    const std::string finding =
        fmt::format("at {}: {} is {}", describe_index(array.shape, found - stored.begin()),
                    with_sign(*found), reason);
    // Classes are numbered without gaps, so a label is real only if the one below it is in use.
    if (certain || (content_ == Content::labels && find(least - 1, least - 1) == stored.end())) {
      throw InputError("{} has a missing value {}. Fill it in, or remove that sample.", name_,
                       finding);
    }
    warn(fmt::format(
        "{} may have a missing value {}. It is taken as data; to say otherwise, set _FillValue.",
        name_, finding));
  }

  const auto unpack = [&](double number) {
    return static_cast<float>(packed() ? (with_sign(number) * scale_) + offset_
                                       : with_sign(number));
  };
  if (fill_) array.fill = unpack(*fill_);
  if (array.eight_bit && !packed() && !made_unsigned_) return;
  if (array.eight_bit && !packed()) {
    array.bytes.resize(stored.size());
    std::ranges::transform(stored, array.bytes.begin(), [&](double number) {
      return static_cast<std::uint8_t>(with_sign(number));
    });
    array.floats = std::vector<float>();
    return;
  }
  array.floats.resize(stored.size());
  std::ranges::transform(stored, array.floats.begin(), unpack);
  array.bytes = std::vector<std::uint8_t>();
  array.eight_bit = false;
}

template void NetcdfVariable::decode(const std::vector<std::uint8_t>&, Array&) const;
template void NetcdfVariable::decode(const std::vector<float>&, Array&) const;
template void NetcdfVariable::decode(const std::vector<double>&, Array&) const;

}  // namespace train
