// Makes sure that all ranks see the same files, whatever their nodes have cached.
#pragma once

#include "checkpoint/format/file.hpp"
#include "control/agreement.hpp"

namespace lockstep::detail::inline checkpoint {

/// Collective. Opens a file to read. If rank 0 sees it and another rank does not, that rank's node
/// may have cached "no such file", so this waits for about as long as NFS remembers that.
File open_shared_file(Agreement& agreement, const std::string& path);

/// Collective. Throws unless all ranks see this folder, and can write parts of one file in it.
void require_shared_folder(Agreement& agreement, const std::string& folder);

}  // namespace lockstep::detail::inline checkpoint
