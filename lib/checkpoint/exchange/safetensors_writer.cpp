#include "checkpoint/exchange/safetensors_writer.hpp"

#include <array>
#include <cmath>

#include "base/access.hpp"
#include "base/settings.hpp"
#include "base/shape.hpp"
#include "checkpoint/exchange/export_files.hpp"
#include "checkpoint/format/finite.hpp"
#include "checkpoint/restore/conversion.hpp"

namespace lockstep::detail::inline checkpoint {
namespace {

DType exported_type(DType type, ExportType wanted) {
  if (!is_float(type)) return type;
  return std::array{type, f16, bf16, f32, f64}[static_cast<int>(wanted)];
}

class TensorWriter {
 public:
  explicit TensorWriter(ExportType type) : type_(type) {}

  [[nodiscard]] HeaderEntry entry(const ExportedTensor& tensor) const {
    const DType type = exported_type(tensor.type, type_);
    return {.name = tensor.name,
            .type = type,
            .shape = tensor.shape,
            .bytes = element_count(tensor.shape) * size_of(type)};
  }

  /// Returns the offset of the tensor's end.
  std::int64_t write(const ExportedTensor& tensor, const File& file, std::int64_t offset) {
    const DType type = exported_type(tensor.type, type_);
    const std::int64_t total = element_count(tensor.shape);
    for (std::int64_t first = 0; first < total; first += piece_elements) {
      const std::int64_t count = std::min(piece_elements, total - first);
      const std::int64_t bytes = count * size_of(type);
      tensor.read(original_.data(), first, count);
      file.write(type == tensor.type ? original_.data() : convert(tensor, type, count), bytes,
                 offset);
      file.start_writeback(bytes, offset);
      offset += bytes;
    }
    return offset;
  }

 private:
  static constexpr std::int64_t piece_elements = mib / 4;

  const double* convert(const ExportedTensor& tensor, DType type, std::int64_t count) {
    convert_floats(converted_.data(), type, original_.data(), tensor.type, count);
    if (all_finite(converted_.data(), count * size_of(type), type)) return converted_.data();
    // An infinity that was there before, as in an attention mask, is no overflow.
    std::vector<double> before(count), after(count);
    convert_floats(before.data(), f64, original_.data(), tensor.type, count);
    convert_floats(after.data(), f64, converted_.data(), type, count);
    for (std::int64_t i = 0; i < count; ++i) {
      if (std::isfinite(before[i]) && !std::isfinite(after[i])) {
        fail(ErrorCode::not_finite,
             "\"{}\" holds {:g}, which is too large for {}. Export in a type with more range.",
             tensor.name, before[i], name_of(type));
      }
    }
    return converted_.data();
  }

  ExportType type_;
  /// Each has room for a piece of any type.
  std::vector<double> original_ = std::vector<double>(piece_elements);
  std::vector<double> converted_ = std::vector<double>(piece_elements);
};

using ShardTensors = std::vector<const ExportedTensor*>;

/// Fills one shard after another, in the tensors' order.
std::vector<ShardTensors> cut_into_shards(const std::vector<ExportedTensor>& tensors,
                                          const TensorWriter& writer, std::int64_t shard_bytes) {
  std::vector<ShardTensors> shards(1);
  std::int64_t filled = 0;
  for (const ExportedTensor& tensor : tensors) {
    const std::int64_t bytes = writer.entry(tensor).bytes;
    if (shard_bytes > 0 && filled > 0 && bytes > 0 && filled + bytes > shard_bytes) {
      shards.emplace_back();
      filled = 0;
    }
    shards.back().push_back(&tensor);
    filled += bytes;
  }
  return shards;
}

void write_shard(File file, ShardTensors tensors, TensorWriter& writer,
                 const HeaderMetadata& metadata) {
  // The format allows no padding. With the widest types first, every tensor is still aligned.
  std::ranges::stable_sort(tensors, std::greater(), [&](const ExportedTensor* tensor) {
    return size_of(writer.entry(*tensor).type);
  });
  std::vector<HeaderEntry> entries;
  for (const ExportedTensor* tensor : tensors) entries.push_back(writer.entry(*tensor));
  const std::string header = encode_header(entries, metadata);
  std::int64_t offset = std::ssize(header);
  file.write(header.data(), offset, 0);
  for (const ExportedTensor* tensor : tensors) offset = writer.write(*tensor, file, offset);
  file.finish();
}

void write_index(const ExportFiles& files, const std::vector<ShardTensors>& shards,
                 const TensorWriter& writer) {
  WeightMap map;
  std::int64_t total_bytes = 0;
  for (std::size_t i = 0; i < shards.size(); ++i) {
    for (const ExportedTensor* tensor : shards[i]) {
      map[tensor->name] = files.names()[i];
      total_bytes += writer.entry(*tensor).bytes;
    }
  }
  const std::string text = encode_index(map, total_bytes);
  File file = files.create(files.entry_name());
  file.write(text.data(), std::ssize(text), 0);
  file.finish();
}

}  // namespace

void check_export_options(const ExportOptions& options) {
  require_known(options.type, ExportType::f64, "type to export in");
  require(options.shard_bytes >= 0, "shard_bytes is {}, and must not be negative",
          options.shard_bytes);
}

void write_safetensors(std::vector<ExportedTensor> tensors, const std::string& path,
                       const ExportOptions& options, HeaderMetadata metadata) {
  metadata["format"] = "pt";  // Hugging Face's Transformers refuses a file that does not say so.
  std::ranges::sort(tensors, {}, &ExportedTensor::name);
  TensorWriter writer(options.type);
  const std::vector<ShardTensors> shards = cut_into_shards(tensors, writer, options.shard_bytes);
  ExportFiles files(path, shards.size());
  if (shards.size() > 1) write_index(files, shards, writer);
  for (std::size_t i = 0; i < shards.size(); ++i)
    write_shard(files.create(files.names()[i]), shards[i], writer, metadata);
  files.commit();
}

}  // namespace lockstep::detail::inline checkpoint
