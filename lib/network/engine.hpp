// The boundary between the library and its plug-in, which alone knows libtorch. The two come from
// one build, so C++ types cross it.
#pragma once

#include <lockstep/array_view.hpp>

#include <optional>
#include <span>
#include <string>

namespace lockstep::detail::inline network {

/// The things that a network can compute. In a package each is a program, whose arguments are the
/// module's tensors, the inputs, what is `given`, and then the loss scale if it has gradients.
enum class Pass {
  forward,   ///< Is given nothing, and returns the outputs.
  backward,  ///< Is given the targets, and returns the parameters' gradients and then the loss.
  adjoint,   ///< Is given the outputs' gradients, and returns the parameters' and the inputs'.
};

/// What messages call the arrays that a pass is given, and those that it writes.
constexpr const char* name_of_given(Pass pass) {
  return pass == Pass::backward ? "target" : "output gradient";
}
constexpr const char* name_of_results(Pass pass) {
  return pass == Pass::forward ? "output" : "input gradient";
}

/// A caller's array that has been found readable.
struct Operand {
  const ArrayView* view;
  bool on_gpu;
};

struct PassCall {
  Pass pass;
  std::vector<Operand> inputs, given, results;
  std::uint64_t seed = 0;
  bool capturing = false;  ///< Whether the stream is being captured into a graph.
  /// For each of the module's tensors, whether its gradient is wanted.
  std::vector<bool> trains = {};
};

/// Dense memory on the team's device, which no other gradient shares.
struct ComputedGradient {
  int tensor;
  void* data;
};

struct ModuleTensor {
  std::string name;
  DType type;
  Shape shape;
  bool is_parameter;
  bool is_frozen;
};

/// The replica's memory.
struct ReplicaMemory {
  std::vector<void*> values;
  double* loss_slot;
  const float* loss_scale;
};

/// Runs one module. Its errors leave it to the caller to name the file.
class Engine {
 public:
  virtual ~Engine() = default;

  [[nodiscard]] virtual const std::vector<ModuleTensor>& tensors() const = 0;
  /// Copies the file's weights into that memory, and works on it from then on.
  virtual void move_to(const ReplicaMemory& memory) = 0;
  /// Queues a pass on the stream, and adds the loss, if it has one, to the slot. What it throws
  /// about an argument comes before any of the caller's arrays is written.
  virtual std::vector<ComputedGradient> run(const PassCall& call) = 0;
  /// Frees the gradients that `run` has returned, in the order of the stream.
  virtual void release_gradients() = 0;
};

enum class FileKind { package, torchscript };

struct EngineRequest {
  std::string path;
  FileKind kind;
  std::string loss;
  std::optional<std::string> loss_file;  ///< If `loss` is not the name of a built-in one.
  int gpu;                               ///< -1 for the CPU.
  Stream stream;
  int threads;
  bool reproducible;
};

/// The plug-in's one symbol is a function of this type. The caller owns the result.
using OpenEngine = Engine*(const EngineRequest& request);
/// Its number must rise with any change to this file.
inline constexpr const char* engine_entry = "lockstep_open_engine_1";

}  // namespace lockstep::detail::inline network
