#pragma once

#include <lockstep/team.hpp>

#include <filesystem>

#include "../dataset.hpp"

namespace train {

/// Collective. Rank 0 reads a folder of IDX files or an HDF5 file, and sends it to the others, so
/// that a file system sees one reader. Bad input throws the same error on every rank.
Dataset load_dataset(lockstep::Team& team, const std::filesystem::path& path);

}  // namespace train
