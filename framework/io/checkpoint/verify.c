/* The first rank leads, and the others can only vouch for files. It reads again whatever they do
 * not vouch for, so a host with a stale view of the storage never makes a checkpoint count as
 * damaged. */
#include "io/checkpoint/verify.h"

#include <fnmatch.h>
#include <stdlib.h>
#include <string.h>

#include "base/activity.h"
#include "io/checkpoint/manifest.h"

/* An empty folder ends the other ranks' part. */
typedef struct {
    bt_path folder;
    uint64_t manifest_checksum;
    bool is_pretrained; /* it has no manifest */
} request;

bt_status bt_verify_present(bt_checkpoint *checkpoint, const char *path, bt_error *err)
{
    bt_path_kind kind;
    BT_TRY(err, bt_path_probe(path, &kind, err));
    if (kind == BT_PATH_MISSING) {
        bt_path_refresh(path);
        BT_TRY(err, bt_path_probe(path, &kind, err));
    }
    return kind == BT_PATH_FILE ? BT_OK : BT_DAMAGE(checkpoint, err, "%s is missing", path);
}

bt_status bt_verify_file(bt_checkpoint *checkpoint, const char *name, const json_t *entry,
                         bt_error *err)
{
    bt_path path = bt_path_format("%s/%s", checkpoint->folder.text, name);
    const json_t *bytes = json_object_get(entry, "bytes");
    const char *checksum = json_string_value(json_object_get(entry, "xxh3"));
    if (strchr(name, '/') || !json_is_integer(bytes) || !checksum)
        return BT_DAMAGE(checkpoint, err, "the manifest's entry for %s is malformed", path.text);
    bt_file_digest digest;
    BT_TRY(err, bt_verify_present(checkpoint, path.text, err));
    BT_TRY(err, bt_file_digest_of(path.text, &digest, err));
    if (digest.bytes != (uint64_t)json_integer_value(bytes))
        return BT_DAMAGE(checkpoint, err, "%s has %llu bytes instead of %lld", path.text,
                         (unsigned long long)digest.bytes, json_integer_value(bytes));
    if (strcmp(bt_hex_of(digest.checksum).text, checksum) != 0)
        return BT_DAMAGE(checkpoint, err, "%s fails its checksum", path.text);
    return BT_OK;
}

/* Under an unchanged layout, a rank thus verifies the shard that it will load, and finds it in its
 * host's page cache. */
static int verifying_rank(const char *name, int ranks)
{
    const size_t prefix = strlen(BT_RANK_FILE_PREFIX);
    if (strncmp(name, BT_RANK_FILE_PREFIX, prefix) != 0)
        return 0;
    return (int)(strtoul(name + prefix, NULL, 10) % (unsigned long)ranks);
}

static bt_status verify_share(bt_checkpoint *checkpoint, int rank, int ranks, bt_error *err)
{
    const char *name;
    json_t *entry;
    json_object_foreach(json_object_get(checkpoint->manifest, "files"), name, entry) {
        if (verifying_rank(name, ranks) == rank)
            BT_TRY(err, bt_verify_file(checkpoint, name, entry, err));
    }
    return BT_OK;
}

/* The world's size if all vouch. */
static int first_in_doubt(const bt_world *world, bool vouches)
{
    bt_activity_note(BT_ACTIVITY_WAITING);
    return (int)bt_world_minimum(world, vouches ? world->size : world->rank);
}

bt_status bt_verify_files(bt_checkpoint *checkpoint, const bt_world *helpers, bt_error *err)
{
    if (!helpers)
        return verify_share(checkpoint, 0, 1, err);
    request asked = {checkpoint->folder, .manifest_checksum = checkpoint->manifest_checksum};
    bt_world_broadcast(helpers, 0, &asked, sizeof asked);
    bt_status status = verify_share(checkpoint, 0, helpers->size, err);
    for (int rank = first_in_doubt(helpers, true); status == BT_OK && rank < helpers->size; rank++)
        status = verify_share(checkpoint, rank, helpers->size, err);
    return status;
}

static int compare_names(const void *a, const void *b)
{
    return strcmp(*(char *const *)a, *(char *const *)b);
}

/* The files go to the ranks round-robin, in the order of their names. */
static bt_status sum_weights(const char *folder, int rank, int ranks, uint64_t *checksum,
                             bt_error *err)
{
    bt_names_list names = {0};
    bt_status status = bt_folder_list(folder, &names, err);
    if (names.count)
        qsort(names.items, names.count, sizeof *names.items, compare_names);
    int turn = 0;
    *checksum = 0;
    BT_EACH(name, names) {
        bt_file_digest digest = {0};
        if (status == BT_OK && fnmatch("*.safetensors", *name, FNM_PERIOD) == 0 &&
            turn++ % ranks == rank)
            status = bt_file_digest_of(bt_path_format("%s/%s", folder, *name).text, &digest, err);
        *checksum += digest.checksum;
    }
    bt_names_list_release(&names);
    return status;
}

bt_status bt_weights_checksum(const char *folder, uint64_t *checksum, bt_error *err)
{
    return sum_weights(folder, 0, 1, checksum, err);
}

/* A rank that cannot read its files leaves the sum wrong. Doubles add the halves exactly. */
static uint64_t sum_weights_of_all(const char *folder, const bt_world *world)
{
    uint64_t own;
    bt_path_refresh(folder);
    (void)sum_weights(folder, world->rank, world->size, &own, &(bt_error){0});
    double halves[] = {(double)(own >> 32), (double)(own & UINT32_MAX)};
    bt_activity_note(BT_ACTIVITY_WAITING);
    bt_world_sum_each(world, halves, BT_COUNT(halves));
    return ((uint64_t)halves[0] << 32) + (uint64_t)halves[1];
}

bool bt_verify_weights_together(const char *folder, uint64_t checksum, const bt_world *helpers)
{
    if (!helpers || helpers->size == 1)
        return false;
    request asked = {bt_path_format("%s", folder), .is_pretrained = true};
    bt_world_broadcast(helpers, 0, &asked, sizeof asked);
    return sum_weights_of_all(folder, helpers) == checksum;
}

static bool can_vouch(const bt_world *world, const request *asked)
{
    bt_checkpoint checkpoint;
    bt_error doubt = {0};
    bt_path_refresh(asked->folder.text);
    const bool whole =
        bt_checkpoint_open_manifest(asked->folder.text, &checkpoint, &doubt) == BT_OK &&
        checkpoint.manifest_checksum == asked->manifest_checksum &&
        verify_share(&checkpoint, world->rank, world->size, &doubt) == BT_OK;
    bt_checkpoint_close(&checkpoint);
    return whole;
}

bt_status bt_verify_finish(bt_world *world, bt_status status, bt_error *err)
{
    for (;;) {
        request asked = {0};
        bt_activity_note(BT_ACTIVITY_WAITING);
        bt_world_broadcast(world, 0, &asked, sizeof asked);
        if (!asked.folder.text[0])
            return bt_world_agree(world, status, err);
        if (asked.is_pretrained)
            sum_weights_of_all(asked.folder.text, world);
        else
            first_in_doubt(world, can_vouch(world, &asked));
    }
}
