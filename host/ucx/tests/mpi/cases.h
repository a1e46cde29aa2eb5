#pragma once

#include <mpi.h>
#include <stdlib.h>
#include <string.h>

#include "../check.h"

/* MPI's errors are fatal, so no return value needs a look. */
#define WORLD MPI_COMM_WORLD

/* `next` and `previous` are our neighbours in a ring. */
extern int rank, size, next, previous;

void point_to_point(void);
void one_sided(void);
void collectives(void);
void threads(void);
