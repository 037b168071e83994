#pragma once

#include <lockstep/exchange.hpp>

#include <functional>

#include "checkpoint/exchange/safetensors_format.hpp"

namespace lockstep::detail::inline checkpoint {

struct ExportedTensor {
  std::string name;
  DType type = f32;  ///< That of the elements which `read` gives.
  Shape shape;
  /// Reads `count` elements, from element `first`, into host memory.
  std::function<void(void* data, std::int64_t first, std::int64_t count)> read;
};

/// Refuses a type or a shard size that makes no sense.
void check_export_options(const ExportOptions& options);

/// Writes the tensors, in a few MiB of memory, and replaces an earlier export atomically. The bytes
/// depend only on the tensors, whatever their order, and on the type, shard size and metadata.
void write_safetensors(std::vector<ExportedTensor> tensors, const std::string& path,
                       const ExportOptions& options, HeaderMetadata metadata);

}  // namespace lockstep::detail::inline checkpoint
