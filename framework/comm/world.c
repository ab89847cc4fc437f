#include "comm/world.h"

#include <ctype.h>
#include <mpi.h>
#include <stdlib.h>
#include <string.h>

#include "base/activity.h"
#include "base/files.h"
#include "base/launch.h"
#include "base/limits.h"

static bool launched_by_mpi(void)
{
    if (bt_launch_size() > 0)
        return bt_launch_size() > 1;
    return getenv("OMPI_COMM_WORLD_SIZE") || getenv("PMIX_RANK") || getenv("PMI_RANK");
}

/* The caller frees the communicator. */
static MPI_Comm split_by_node(const bt_world *world)
{
    MPI_Comm node;
    MPI_Comm_split_type(MPI_COMM_WORLD, MPI_COMM_TYPE_SHARED, world->rank, MPI_INFO_NULL, &node);
    return node;
}

/* An MPI call fails mostly because its peer has died. MPI's own handler would end this rank with no
 * record of that, and it could be blamed if it ended first. */
/* NOLINTNEXTLINE(readability-non-const-parameter): the type is MPI's */
static void abort_on_error(MPI_Comm *communicator, int *code, ...)
{
    char text[MPI_MAX_ERROR_STRING] = "";
    int length;
    (void)communicator;
    MPI_Error_string(*code, text, &length);
    bt_activity_abort(bt_path_format("an MPI call has failed: %s", text).text);
}

void bt_world_join(bt_world *world)
{
    *world = (bt_world){.size = 1, .node_size = 1, .uses_mpi = launched_by_mpi()};
    bt_memlock_raise();
    if (!world->uses_mpi)
        return;
    int provided;
    MPI_Init_thread(NULL, NULL, MPI_THREAD_FUNNELED, &provided);
    MPI_Errhandler handler; /* which every communicator that is split off inherits */
    MPI_Comm_create_errhandler(abort_on_error, &handler);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, handler);
    MPI_Errhandler_free(&handler);
    MPI_Comm_rank(MPI_COMM_WORLD, &world->rank);
    MPI_Comm_size(MPI_COMM_WORLD, &world->size);

    MPI_Comm node = split_by_node(world);
    MPI_Comm_rank(node, &world->node_rank);
    MPI_Comm_size(node, &world->node_size);
    MPI_Comm_free(&node);
}

bt_mpi_name bt_mpi_library(void)
{
    char version[MPI_MAX_LIBRARY_VERSION_STRING] = "";
    int length;
    MPI_Get_library_version(version, &length);
    bt_mpi_name name = {""};
    size_t kept = 0;
    for (const char *c = version; *c && !strchr(",\n", *c) && kept + 1 < sizeof name.text; c++)
        if (!isspace((unsigned char)*c) || (kept > 0 && name.text[kept - 1] != ' '))
            name.text[kept++] = isspace((unsigned char)*c) ? ' ' : *c;
    return name;
}

bt_status bt_world_check_size(bt_world *world, bt_error *err)
{
    if (bt_launch_size() == 0 || bt_launch_size() == world->size)
        return BT_OK;
    world->failure_is_shared = true;
    return BT_FAIL(err, BT_BAD_INPUT,
                   "%d ranks were launched, but MPI joined this one to a world of %d, so the "
                   "launcher does not suit %s: put that library's mpirun first on the PATH, or "
                   "under Slurm set resources.mpi to pmix for Open MPI, or to mpirun",
                   bt_launch_size(), world->size, bt_mpi_library().text);
}

void bt_world_leave(const bt_world *world, bool failed, int exit_status)
{
    if (!world->uses_mpi)
        return;
    if (failed && !world->failure_is_shared)
        MPI_Abort(MPI_COMM_WORLD, exit_status);
    MPI_Finalize();
}

bt_status bt_world_agree(bt_world *world, bt_status status, bt_error *err)
{
    bt_activity_note(BT_ACTIVITY_WAITING);
    int first_failed = (int)bt_world_minimum(world, status == BT_OK ? world->size : world->rank);
    if (first_failed == world->size)
        return BT_OK;
    /* The frames point into the failed rank's memory. */
    if (world->rank != first_failed)
        err->frame_count = 0;
    bt_world_broadcast(world, first_failed, &err->status, sizeof err->status);
    bt_world_broadcast(world, first_failed, err->message, sizeof err->message);
    world->failure_is_shared = true;
    if (first_failed > 0 && err->status != BT_BAD_INPUT)
        bt_error_prefix(err, "rank %d", first_failed);
    return err->status;
}

void bt_world_broadcast(const bt_world *world, int root, void *bytes, size_t size)
{
    if (world->uses_mpi)
        MPI_Bcast(bytes, (int)size, MPI_BYTE, root, MPI_COMM_WORLD);
}

void bt_world_gather(const bt_world *world, const void *mine, void *all, size_t size)
{
    if (world->uses_mpi)
        MPI_Allgather(mine, (int)size, MPI_BYTE, all, (int)size, MPI_BYTE, MPI_COMM_WORLD);
    else
        memcpy(all, mine, size);
}

void bt_world_gather_on_node(const bt_world *world, const void *mine, void *all, size_t size)
{
    if (!world->uses_mpi) {
        memcpy(all, mine, size);
        return;
    }
    MPI_Comm node = split_by_node(world);
    MPI_Allgather(mine, (int)size, MPI_BYTE, all, (int)size, MPI_BYTE, node);
    MPI_Comm_free(&node);
}

/* Aborts if there is no memory for the text, since its sender would wait for ever. */
static char *receive_text(int rank)
{
    MPI_Status status;
    int size;
    MPI_Probe(rank, 0, MPI_COMM_WORLD, &status);
    MPI_Get_count(&status, MPI_CHAR, &size);
    char *text = malloc((size_t)size);
    if (!text)
        MPI_Abort(MPI_COMM_WORLD, BT_EXIT_FAILED);
    MPI_Recv(text, size, MPI_CHAR, rank, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
    return text;
}

bt_status bt_world_collect(const bt_world *world, const char *mine, bt_text_taker *take,
                           void *context, bt_error *err)
{
    bt_activity_note(BT_ACTIVITY_WAITING);
    if (world->rank > 0) {
        MPI_Send(mine, (int)strlen(mine) + 1, MPI_CHAR, 0, 0, MPI_COMM_WORLD);
        return BT_OK;
    }
    bt_status status = take(context, mine, err);
    for (int rank = 1; rank < world->size; rank++) {
        char *text = receive_text(rank);
        status = status == BT_OK ? take(context, text, err) : status;
        free(text);
    }
    return status;
}

void bt_world_sum_each(const bt_world *world, double *numbers, size_t count)
{
    if (world->uses_mpi)
        MPI_Allreduce(MPI_IN_PLACE, numbers, (int)count, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
}

double bt_world_sum(const bt_world *world, double number)
{
    bt_world_sum_each(world, &number, 1);
    return number;
}

double bt_world_minimum(const bt_world *world, double number)
{
    if (world->uses_mpi)
        MPI_Allreduce(MPI_IN_PLACE, &number, 1, MPI_DOUBLE, MPI_MIN, MPI_COMM_WORLD);
    return number;
}
