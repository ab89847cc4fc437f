#include "worker/rank/tensorboard.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "base/array.h"
#include "base/clock.h"
#include "base/log.h"
#include "tensorboard.pb-c.h"

enum { SESSION_STARTS = 1 };

/* zlib has only the other CRC-32. */
static uint32_t masked_crc32c(const void *bytes, size_t size)
{
    static uint32_t table[256];
    for (uint32_t byte = 1; !table[255]; byte++) {
        uint32_t entry = byte;
        for (int bit = 0; bit < 8; bit++)
            entry = entry >> 1 ^ (entry & 1 ? 0x82f63b78 : 0);
        table[byte] = entry;
    }
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < size; i++)
        crc = crc >> 8 ^ table[(crc ^ ((const uint8_t *)bytes)[i]) & 0xff];
    return (~crc >> 15 | ~crc << 17) + 0xa282ead8;
}

static void write_checked(const void *bytes, size_t size, FILE *file)
{
    fwrite(bytes, size, 1, file);
    fwrite(&(uint32_t){masked_crc32c(bytes, size)}, sizeof(uint32_t), 1, file);
}

static void give_up(bt_tensorboard *board)
{
    bt_log(BT_LOG_WARNING, "cannot write TensorBoard's events (%m); going on without them");
    bt_tensorboard_close(board);
}

static void write_event(bt_tensorboard *board, Tb__Event event)
{
    if (!board->file)
        return;

    event.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&tb__event__descriptor);
    event.wall_time = bt_clock_date();
    uint8_t *payload = malloc(tb__event__get_packed_size(&event));
    if (!payload) {
        give_up(board);
        return;
    }
    uint64_t size = tb__event__pack(&event, payload);
    write_checked(&size, sizeof size, board->file);
    write_checked(payload, size, board->file);
    free(payload);
    if (fflush(board->file) != 0)
        give_up(board);
}

/* Readers take the files in the order of their names. A time in them, as is usual, would trust the
 * clocks of different nodes. */
bt_tensorboard bt_tensorboard_open(const char *run, int attempt, int64_t step)
{
    bt_path folder = bt_path_format("%s/tensorboard", run);
    bt_path path = bt_path_format("%s/events.out.tfevents.attempt-%06d", folder.text, attempt);
    bt_tensorboard board = {0};
    if (bt_folder_create(folder.text, &(bt_error){0}) != BT_OK ||
        !(board.file = fopen(path.text, "ae")))
        give_up(&board);
    write_event(&board, (Tb__Event){.kind_case = TB__EVENT__KIND_FILE_VERSION,
                                    .file_version = "brain.Event:2"});
    Tb__Session session = TB__SESSION__INIT;
    session.status = SESSION_STARTS;
    write_event(
        &board,
        (Tb__Event){.step = step + 1, .kind_case = TB__EVENT__KIND_SESSION, .session = &session});
    return board;
}

void bt_tensorboard_close(bt_tensorboard *board)
{
    if (board->file)
        fclose(board->file);
    board->file = NULL;
}

static void add_scalar(Tb__Summary *summary, Tb__Scalar *storage, bt_named_metric metric)
{
    if (isnan(metric.value))
        return;
    Tb__Scalar *scalar = summary->scalars[summary->n_scalars] = &storage[summary->n_scalars];
    *scalar = (Tb__Scalar){PROTOBUF_C_MESSAGE_INIT(&tb__scalar__descriptor), (char *)metric.name,
                           TB__SCALAR__KIND_VALUE, .value = (float)metric.value};
    summary->n_scalars++;
}

void bt_tensorboard_record(bt_tensorboard *board, const bt_metrics *metrics, double mfu)
{
    if (!board->file)
        return;
    const bt_named_metric fixed[] = {
        {"train/loss", metrics->loss},
        {"train/grad_norm", metrics->grad_norm},
        {"train/lr", metrics->lr},
        {"validation/loss", metrics->validated ? metrics->validation_loss : NAN},
        {"speed/tokens_per_s", metrics->tokens_per_s},
        {"speed/step_ms", metrics->step_ms},
        {"speed/mfu", mfu},
        {"speed/utilisation", mfu}, /* the released name */
        {"speed/memory_bytes", (double)metrics->memory_bytes},
    };
    size_t most = BT_COUNT(fixed) + metrics->named.count;
    Tb__Summary summary = {PROTOBUF_C_MESSAGE_INIT(&tb__summary__descriptor),
                           .scalars = malloc(most * (sizeof(Tb__Scalar *) + sizeof(Tb__Scalar)))};
    if (!summary.scalars) {
        give_up(board);
        return;
    }
    Tb__Scalar *storage = (Tb__Scalar *)(summary.scalars + most);
    for (size_t i = 0; i < BT_COUNT(fixed); i++)
        add_scalar(&summary, storage, fixed[i]);
    char moved[BT_COUNT(fixed)][64];
    BT_EACH(metric, metrics->named) {
        /* Two series under one tag would be drawn as one, so the named one moves to named/. */
        size_t i = 0;
        while (i < BT_COUNT(fixed) && strcmp(fixed[i].name, metric->name) != 0)
            i++;

        if (i < BT_COUNT(fixed))
            snprintf(moved[i], sizeof moved[i], "named/%s", fixed[i].name);
        add_scalar(&summary, storage,
                   (bt_named_metric){i < BT_COUNT(fixed) ? moved[i] : metric->name, metric->value});
    }
    write_event(board, (Tb__Event){.step = metrics->step,
                                   .kind_case = TB__EVENT__KIND_SUMMARY,
                                   .summary = &summary});
    free(summary.scalars);
}

void bt_tensorboard_sync(const bt_tensorboard *board)
{
    if (board->file)
        fsync(fileno(board->file));
}
