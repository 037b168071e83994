/* What a fragment of C in the manual may use without declaring it. */
#include <lockstep/lockstep.h>
#include <stdio.h>

extern MPI_Comm comm;
extern lockstep_team* team;
extern lockstep_replica* model;
extern lockstep_optimizer* optimizer;
extern lockstep_sampler* sampler;
extern lockstep_checkpoints* checkpoints;
extern lockstep_stop* stop;
extern lockstep_grain grain;
extern lockstep_stream stream;
extern int id;
