#pragma once

#include <hdf5.h>

#include <optional>
#include <string>
#include <vector>

#include "array.hpp"

namespace train {

/// What a dataset's attributes say about its numbers, by netCDF's conventions: how they are packed,
/// and which of them mark a missing value. A dataset without such attributes is left as it is.
class NetcdfVariable {
 public:
  NetcdfVariable(hid_t dataset, std::string name, Content content);

  /// Whether `decode` needs the stored numbers more exactly than a float holds them.
  [[nodiscard]] bool needs_doubles() const;

  /// Throws if a value is missing, and otherwise puts the decoded numbers in `array`. `stored` has
  /// bytes, floats or doubles, and may be a member of `array`.
  template <class Stored>
  void decode(const std::vector<Stored>& stored, Array& array) const;

 private:
  /// Stored numbers from `least` to `most` mark a missing value.
  struct Marker {
    double least = 0;
    double most = 0;
    std::string reason;
    bool certain = true;  ///< If not, such a number may be real data, and draws only a warning.
  };

  /// An attribute's numbers, in the terms of the variable's stored ones.
  [[nodiscard]] std::vector<double> stored_numbers(hid_t dataset, const char* attribute) const;
  void add_valid_range(hid_t dataset);
  void add_default_fill(hid_t dataset, bool is_signed);
  /// A stored integer as `_Unsigned` says that it is meant.
  [[nodiscard]] double with_sign(double stored) const;
  [[nodiscard]] bool packed() const { return scale_ != 1 || offset_ != 0; }

  std::string name_;
  Content content_;
  bool is_integer_ = false;
  int bits_ = 0;
  bool made_unsigned_ = false;
  double scale_ = 1;
  double offset_ = 0;
  std::optional<double> fill_;  ///< HDF5's, which is there whether or not an attribute names it.
  std::vector<Marker> markers_;
};

}  // namespace train
