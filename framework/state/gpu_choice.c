/* A maximum matching of ranks to GPUs, by augmenting paths. Taking the first free GPU would fail
 * where rank 0 sees two GPUs and rank 1 only the first of them. */
#include "state/gpu_choice.h"

#include <stdlib.h>
#include <string.h>

typedef struct {
    const bt_visible_gpus *by_rank;
    int ranks;
    int *choices;
    bool *is_visited;
} matching;

static int holder_of(const matching *m, const char *uuid)
{
    for (int rank = 0; rank < m->ranks; rank++)
        if (m->choices[rank] >= 0 && strcmp(m->by_rank[rank].uuids[m->choices[rank]], uuid) == 0)
            return rank;
    return -1;
}

/* Takes a free GPU, or else one whose holder can move to another. */
static bool place(const matching *m, int rank)
{
    const bt_visible_gpus *visible = &m->by_rank[rank];
    m->is_visited[rank] = true;
    for (int displaces = 0; displaces <= 1; displaces++)
        for (int index = 0; index < visible->count; index++) {
            int holder = holder_of(m, visible->uuids[index]);
            if (holder < 0 || (displaces && !m->is_visited[holder] && place(m, holder))) {
                m->choices[rank] = index;
                return true;
            }
        }
    return false;
}

/* The ranks that a failed search visited see, between them, one GPU fewer than they are. */
static bt_status refuse(const matching *m, int rank, bt_error *err)
{
    int rivals = 0;
    for (int other = 0; other < m->ranks; other++)
        rivals += m->is_visited[other];
    return BT_FAIL(err, BT_BAD_INPUT,
                   "%d ranks on this machine need a GPU each, and it has %d for them (%s%s): lower "
                   "resources.ranks, or give each rank another GPU in CUDA_VISIBLE_DEVICES; under "
                   "Slurm, ask with --gres or --gpus-per-node, and check any --gpu-bind",
                   rivals, rivals - 1, m->by_rank[rank].uuids[0], rivals > 2 ? ", ..." : "");
}

bt_status bt_gpus_choose(const bt_visible_gpus *by_rank, int ranks, bool may_share, int *choices,
                         bt_error *err)
{
    const matching m = {by_rank, ranks, choices, calloc((size_t)ranks, sizeof(bool))};
    if (!m.is_visited)
        return BT_OUT_OF_MEMORY(err);
    for (int rank = 0; rank < ranks; rank++)
        choices[rank] = -1;
    bt_status status = BT_OK;
    for (int rank = 0; rank < ranks && status == BT_OK; rank++) {
        memset(m.is_visited, 0, (size_t)ranks * sizeof(bool));
        if (by_rank[rank].count > 0 && !place(&m, rank) && !may_share)
            status = refuse(&m, rank, err);
    }
    for (int rank = 0; rank < ranks; rank++)
        if (choices[rank] < 0 && by_rank[rank].count > 0)
            choices[rank] = rank % by_rank[rank].count;
    free(m.is_visited);
    return status;
}
