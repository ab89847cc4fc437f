/* A rank's number and the world size, read from the environment before MPI_Init(). */
#ifndef BT_BASE_LAUNCH_H
#define BT_BASE_LAUNCH_H

/* The launcher exports the world size, so that ranks can detect an MPI that starts each as rank 0
 * of 1. */
void bt_launch_announce(int ranks);
int bt_launch_size(void); /* 0 if nobody has said, as under a user's own mpirun */

int bt_launch_rank(void);

#endif
