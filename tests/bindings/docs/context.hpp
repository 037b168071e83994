// What a fragment of C++ in the manual may use without declaring it.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdio>
#include <lockstep/lockstep.hpp>

namespace ls = lockstep;

extern MPI_Comm comm;
extern ls::Team team;
extern ls::Replica model;
extern ls::Optimizer optimizer;
extern ls::Sampler sampler;
extern ls::Checkpoints checkpoints;
extern ls::Stop stop;
extern ls::Grain grain;
extern ls::Stream stream;
extern ls::TensorId id;
