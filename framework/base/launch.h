/* What a rank knows of its launch from its environment, before MPI is up. */
#ifndef BT_BASE_LAUNCH_H
#define BT_BASE_LAUNCH_H

/* Whoever launches ranks tells them how many there are. */
void bt_launch_announce(int ranks);
int bt_launch_size(void); /* 0 if nobody has said, as under a user's own mpirun */

int bt_launch_rank(void);

#endif
