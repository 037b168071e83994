#include "support/world.hpp"

#include <optional>

#include "support/test.hpp"

namespace lockstep::test {
namespace {

std::optional<Team> shared_team;

struct WorldOwner {
  ~WorldOwner() { shared_team.reset(); }
};

BOOST_TEST_GLOBAL_FIXTURE(WorldOwner);

void check_placement(const Team& team) {
  BOOST_TEST(std::string(name_of(team.device())) == (on_gpu() ? "cuda" : "cpu"));
  const char* asked = std::getenv("LOCKSTEP_TRANSPORT");
  if (asked != nullptr && std::string_view(asked) != "auto") {
    BOOST_TEST(std::string(name_of(team.transport())) == asked);
  }
}

}  // namespace

Team& world() {
  if (!shared_team) check_placement(shared_team.emplace(MPI_COMM_WORLD));
  return *shared_team;
}

Team split_world(int colour, const TeamOptions& options) {
  MPI_Comm part = MPI_COMM_NULL;
  MPI_Comm_split(MPI_COMM_WORLD, colour, 0, &part);
  Team team(part, options);
  MPI_Comm_free(&part);
  return team;
}

std::int64_t held(const Team& team, std::string_view purpose) {
  std::int64_t bytes = 0;
  for (const MemoryUse& use : team.memory()) {
    if (purpose.empty() || use.purpose == purpose) bytes += use.device_bytes + use.host_bytes;
  }
  return bytes;
}

}  // namespace lockstep::test
