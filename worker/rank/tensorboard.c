#include "worker/rank/tensorboard.h"

#include <math.h>
#include <unistd.h>

#include "base/array.h"
#include "base/clock.h"
#include "base/log.h"
#include "tensorboard.pb-c.h"

enum { EVENT_BYTES_MAX = 512, SESSION_STARTS = 1 };

static uint32_t masked_crc32c(const void *bytes, size_t size)
{
    uint32_t crc = UINT32_MAX;
    for (size_t i = 0; i < size; i++) {
        crc ^= ((const uint8_t *)bytes)[i];
        for (int bit = 0; bit < 8; bit++)
            crc = crc >> 1 ^ (crc & 1 ? 0x82f63b78 : 0);
    }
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
    uint8_t payload[EVENT_BYTES_MAX];
    event.base = (ProtobufCMessage)PROTOBUF_C_MESSAGE_INIT(&tb__event__descriptor);
    event.wall_time = bt_clock_date();
    uint64_t size = tb__event__pack(&event, payload);
    write_checked(&size, sizeof size, board->file);
    write_checked(payload, size, board->file);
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

void bt_tensorboard_record(bt_tensorboard *board, const bt_metrics *metrics, double utilisation)
{
    const struct {
        char *tag;
        double value;
    } figures[] = {
        {"train/loss", metrics->loss},
        {"train/grad_norm", metrics->grad_norm},
        {"train/lr", metrics->lr},
        {"validation/loss", metrics->validated ? metrics->validation_loss : NAN},
        {"speed/tokens_per_s", metrics->tokens_per_s},
        {"speed/step_ms", metrics->step_ms},
        {"speed/utilisation", utilisation},
        {"speed/memory_bytes", (double)metrics->memory_bytes},
    };
    Tb__Scalar scalars[BT_COUNT(figures)], *known[BT_COUNT(figures)];
    Tb__Summary summary = {PROTOBUF_C_MESSAGE_INIT(&tb__summary__descriptor), .scalars = known};
    for (size_t i = 0; i < BT_COUNT(figures); i++) {
        scalars[i] = (Tb__Scalar){PROTOBUF_C_MESSAGE_INIT(&tb__scalar__descriptor), figures[i].tag,
                                  TB__SCALAR__KIND_VALUE, .value = (float)figures[i].value};
        if (!isnan(figures[i].value))
            known[summary.n_scalars++] = &scalars[i];
    }
    write_event(board, (Tb__Event){.step = metrics->step,
                                   .kind_case = TB__EVENT__KIND_SUMMARY,
                                   .summary = &summary});
}

void bt_tensorboard_sync(const bt_tensorboard *board)
{
    if (board->file)
        fsync(fileno(board->file));
}
