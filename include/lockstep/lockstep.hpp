// The whole C++ API.
#pragma once

#include <lockstep/array_view.hpp>
#include <lockstep/checkpoint_file.hpp>
#include <lockstep/checkpoints.hpp>
#include <lockstep/custom_rule.hpp>
#include <lockstep/diagnostics.hpp>
#include <lockstep/error.hpp>
#include <lockstep/exchange.hpp>
#include <lockstep/lbfgs.hpp>
#include <lockstep/network.hpp>
#include <lockstep/optimizer.hpp>
#include <lockstep/parse.hpp>
#include <lockstep/replica.hpp>
#include <lockstep/reservoir.hpp>
#include <lockstep/sampler.hpp>
#include <lockstep/schedule.hpp>
#include <lockstep/snapshots.hpp>
#include <lockstep/statistics.hpp>
#include <lockstep/stop.hpp>
#include <lockstep/team.hpp>
#include <lockstep/tensor.hpp>
#include <lockstep/types.hpp>
