// The doctor's report, as text or as JSON.
#pragma once

#include <cstdio>

#include "findings.hpp"
#include "survey.hpp"

namespace lockstep::tools {

/// Whether every sum, step and save was right. Findings are only warnings.
bool is_healthy(const JobSurvey& job);

void print_json_report(const JobSurvey& job);

// The text is printed a part at a time, so that it shows how far a job came that then was killed.

void print_placement(const JobSurvey& job);
void print_step_trial(const StepTrial& trial);
void print_folder_trial(const FolderTrial& trial);
void print_conclusion(const JobSurvey& job);
void print_finding(std::FILE* stream, const Finding& finding);

/// A rank's survey as bytes for another rank, and back.
std::vector<std::uint8_t> pack_survey(const RankSurvey& survey);
RankSurvey unpack_survey(const std::uint8_t* bytes, int length);

}  // namespace lockstep::tools
