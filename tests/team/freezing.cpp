// Usage: freezing N FOLDER. A whole run, in which the last rank stops for good at its N-th MPI
// call. With N = 0 nothing stops, and that rank prints the name of each call. Of a run of polls,
// only the first counts, so that the calls are the same in every run.
#include <csignal>
#include <cstdio>
#include <lockstep/lockstep.hpp>
#include <string>

namespace {

namespace ls = lockstep;

bool counts = false;
int calls_left = 0;
bool polling = false;

void note(const char* call, bool is_poll = false) {
  if (!counts || (std::exchange(polling, is_poll) && is_poll)) return;
  if (calls_left <= 0) std::printf("%s\n", call);
  if (--calls_left == 0) std::raise(SIGSTOP);
}

void train(const char* folder) {
  const std::string trace = std::string(folder) + ".json";
  ls::Team team(MPI_COMM_WORLD,
                {.device = ls::DeviceKind::cpu, .parent = MPI_COMM_WORLD, .trace = trace.c_str()});
  ls::Replica model(team, {ls::parameter("w", ls::f32, {10})});
  ls::Optimizer optimizer(model, ls::Adam{});
  ls::Sampler sampler(team, {.samples = 8, .batch = 4});
  ls::Stop stop(team);
  ls::Checkpoints checkpoints(team, folder);
  checkpoints.track(model, optimizer, sampler);
  checkpoints.restore();
  model.replicate();
  optimizer.step();
  if (!stop.requested()) checkpoints.save(1);
}

}  // namespace

// The profiling interface lets a program stand in front of any MPI call.
// NOLINTBEGIN(readability-identifier-naming, readability-inconsistent-declaration-parameter-name,
// bugprone-macro-parentheses)
#define NOTED(name, is_poll, parameters, arguments) \
  extern "C" int name parameters {                  \
    note(#name, is_poll);                           \
    return P##name arguments;                       \
  }
// clang-format off
NOTED(MPI_Comm_dup, false, (MPI_Comm c, MPI_Comm* n), (c, n))
NOTED(MPI_Comm_idup, false, (MPI_Comm c, MPI_Comm* n, MPI_Request* r), (c, n, r))
NOTED(MPI_Comm_split, false, (MPI_Comm c, int a, int k, MPI_Comm* n), (c, a, k, n))
NOTED(MPI_Comm_split_type, false, (MPI_Comm c, int a, int k, MPI_Info i, MPI_Comm* n), (c, a, k, i, n))
NOTED(MPI_Comm_free, false, (MPI_Comm* c), (c))
NOTED(MPI_Iallreduce, false, (const void* s, void* d, int n, MPI_Datatype t, MPI_Op o, MPI_Comm c, MPI_Request* r), (s, d, n, t, o, c, r))
NOTED(MPI_Ireduce, false, (const void* s, void* d, int n, MPI_Datatype t, MPI_Op o, int w, MPI_Comm c, MPI_Request* r), (s, d, n, t, o, w, c, r))
NOTED(MPI_Iallgather, false, (const void* s, int m, MPI_Datatype u, void* d, int n, MPI_Datatype t, MPI_Comm c, MPI_Request* r), (s, m, u, d, n, t, c, r))
NOTED(MPI_Ibcast, false, (void* d, int n, MPI_Datatype t, int w, MPI_Comm c, MPI_Request* r), (d, n, t, w, c, r))
NOTED(MPI_Isend, false, (const void* s, int n, MPI_Datatype t, int w, int g, MPI_Comm c, MPI_Request* r), (s, n, t, w, g, c, r))
NOTED(MPI_Irecv, false, (void* d, int n, MPI_Datatype t, int w, int g, MPI_Comm c, MPI_Request* r), (d, n, t, w, g, c, r))
NOTED(MPI_Test, true, (MPI_Request* r, int* f, MPI_Status* s), (r, f, s))
// clang-format on
// NOLINTEND(readability-identifier-naming, readability-inconsistent-declaration-parameter-name,
// bugprone-macro-parentheses)

int main(int argc, char** argv) {
  MPI_Init(&argc, &argv);
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  counts = rank == size - 1;
  calls_left = std::stoi(argv[1]);
  try {
    train(argv[2]);
  } catch (const ls::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    MPI_Abort(MPI_COMM_WORLD, 1);
  }
  MPI_Finalize();
}
