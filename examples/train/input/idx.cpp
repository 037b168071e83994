// IDX is two zero bytes, a type code, the number of dimensions, a 32-bit extent for each, and then
// the elements. All numbers are big-endian.
#include "idx.hpp"

#include <fmt/format.h>
#include <zlib.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cerrno>
#include <cstring>
#include <memory>
#include <span>

namespace train {
namespace {

/// zlib passes a file that is not gzipped through as it is.
class Stream {
 public:
  explicit Stream(const std::filesystem::path& path)
      : name_(fmt::format("\"{}\"", path.string())), file_(gzopen(path.c_str(), "rb"), gzclose) {
    if (!file_) throw InputError("cannot open {}: {}", name_, std::strerror(errno));
    gzbuffer(file_.get(), 1 << 17);
  }

  [[nodiscard]] const std::string& name() const { return name_; }

  /// Reads less than asked only at the end of the file.
  std::size_t read(std::span<std::uint8_t> into) {
    const std::size_t got = gzfread(into.data(), 1, into.size(), file_.get());
    int status = Z_OK;
    gzerror(file_.get(), &status);
    if (status == Z_ERRNO) throw InputError("cannot read {}: {}", name_, std::strerror(errno));
    if (status == Z_BUF_ERROR) {
      throw InputError("{} is truncated: its gzip stream has no end. Fetch it again.", name_);
    }
    if (status != Z_OK) throw InputError("{} is a damaged gzip file. Fetch it again.", name_);
    return got;
  }

 private:
  std::string name_;
  std::unique_ptr<gzFile_s, decltype(&gzclose)> file_;
};

template <class T>
T from_big_endian(const std::uint8_t* from) {
  std::array<std::uint8_t, sizeof(T)> bytes{};
  std::copy_n(from, sizeof(T), bytes.begin());
  if (std::endian::native == std::endian::little) std::ranges::reverse(bytes);
  return std::bit_cast<T>(bytes);
}

template <class T>
T read_header_field(Stream& stream) {
  std::array<std::uint8_t, sizeof(T)> bytes{};
  if (stream.read(bytes) < bytes.size()) {
    throw InputError("{} is truncated: it ends within its header. Fetch it again.", stream.name());
  }
  return from_big_endian<T>(bytes.data());
}

template <class T>
void read_elements(Stream& stream, Array& array) {
  constexpr std::int64_t size = sizeof(T);
  constexpr bool as_bytes = std::is_same_v<T, std::uint8_t>;
  const std::int64_t promised = size * element_count(array, as_bytes ? 1 : sizeof(float));
  std::vector<std::uint8_t> piece(std::min<std::int64_t>(promised, 1 << 20));
  for (std::int64_t done = 0; done < promised; done += std::ssize(piece)) {
    piece.resize(std::min(std::ssize(piece), promised - done));
    if (const std::size_t got = stream.read(piece); got < piece.size()) {
      throw InputError(
          "{} is truncated: its header claims the shape {}, which is {} bytes, and it holds {}. "
          "Fetch it again.",
          array.name, describe_shape(array), promised, done + got);
    }
    if constexpr (as_bytes) {
      array.bytes.insert(array.bytes.end(), piece.begin(), piece.end());
    } else {
      for (std::size_t at = 0; at < piece.size(); at += size) {
        array.floats.push_back(static_cast<float>(from_big_endian<T>(&piece[at])));
      }
    }
  }
  array.eight_bit = size == 1;
  // Reading to the end also makes zlib check the CRC.
  if (stream.read(piece) > 0) {
    throw InputError("{} holds more than the shape {} that its header claims", array.name,
                     describe_shape(array));
  }
}

using Reader = void (*)(Stream&, Array&);

Reader reader_for(std::uint32_t type_code) {
  switch (type_code) {
    case 0x08:
      return read_elements<std::uint8_t>;
    case 0x09:
      return read_elements<std::int8_t>;
    case 0x0b:
      return read_elements<std::int16_t>;
    case 0x0c:
      return read_elements<std::int32_t>;
    case 0x0d:
      return read_elements<float>;
    case 0x0e:
      return read_elements<double>;
    default:
      return nullptr;
  }
}

}  // namespace

Array read_idx(const std::filesystem::path& path) {
  Stream stream(path);
  Array array{.name = stream.name()};
  const auto magic = read_header_field<std::uint32_t>(stream);
  const Reader read = reader_for(magic >> 8);
  if (read == nullptr) {
    throw InputError("{} is not an IDX file: it starts with {:08x}, not with the likes of 00000803",
                     array.name, magic);
  }
  array.shape.resize(magic & 0xff);
  for (std::int64_t& extent : array.shape) extent = read_header_field<std::uint32_t>(stream);
  read(stream, array);
  return array;
}

}  // namespace train
