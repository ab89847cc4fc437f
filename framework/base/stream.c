#include "base/stream.h"

#include <fcntl.h>
#include <signal.h>
#include <spawn.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/wait.h>
#include <unistd.h>
#include <zlib.h>
#include <zstd.h>
#include <zstd_errors.h>

#include "base/files.h"

enum {
    PIPE_BYTES = 1 << 20,
    COMPRESSED_BYTES = 128 << 10,
    GZIP_MAGIC = 0x088b1f,
    GZIP_WINDOW = MAX_WBITS + 16
};

struct bt_stream {
    const char *path, *compression;
    FILE *file;
    pid_t program;      /* while one runs */
    int program_errors; /* a file in memory */
    z_stream gzip;
    ZSTD_DStream *zstd;
    bool between_frames; /* where a compressed file may end */
    ZSTD_inBuffer input;
    unsigned char compressed[COMPRESSED_BYTES];
};

static bt_status choose_decoder(bt_stream *stream, uint32_t magic, bt_error *err)
{
    if ((magic & 0xffffff) == GZIP_MAGIC) {
        stream->compression = "gzip";
        return inflateInit2(&stream->gzip, GZIP_WINDOW) == Z_OK ? BT_OK : BT_OUT_OF_MEMORY(err);
    }
    if (magic == ZSTD_MAGICNUMBER ||
        (magic & ZSTD_MAGIC_SKIPPABLE_MASK) == ZSTD_MAGIC_SKIPPABLE_START) {
        stream->compression = "zstd";
        return (stream->zstd = ZSTD_createDStream()) ? BT_OK : BT_OUT_OF_MEMORY(err);
    }
    return BT_OK;
}

bt_status bt_stream_open(const char *path, bt_stream **out, bt_error *err)
{
    bt_stream *stream = *out = calloc(1, sizeof *stream);
    if (!stream)
        return BT_OUT_OF_MEMORY(err);
    stream->path = path;
    int descriptor = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (descriptor < 0)
        return BT_FAIL_ERRNO(err, "cannot read %s: %m", path);
    if (!(stream->file = fdopen(descriptor, "r"))) {
        close(descriptor);
        return BT_OUT_OF_MEMORY(err);
    }
    struct stat info;
    if (fstat(descriptor, &info) != 0)
        return BT_FAIL_ERRNO(err, "cannot read %s: %m", path);
    if (!S_ISREG(info.st_mode))
        return BT_FAIL(err, BT_BAD_INPUT, "%s is not a regular file", path);
    uint32_t magic = 0;
    if (pread(descriptor, &magic, sizeof magic, 0) < 0)
        return BT_FAIL(err, BT_FAILED, "cannot read %s: %m", path);
    return choose_decoder(stream, magic, err);
}

bt_status bt_stream_open_program(const char *path, char *const *arguments, bt_stream **out,
                                 bt_error *err)
{
    bt_stream *stream = *out = calloc(1, sizeof *stream);
    if (!stream)
        return BT_OUT_OF_MEMORY(err);
    stream->path = path;
    int ends[2];
    if (pipe2(ends, O_CLOEXEC) != 0)
        return BT_FAIL(err, BT_FAILED, "cannot read %s: %m", path);
    fcntl(ends[0], F_SETPIPE_SZ, PIPE_BYTES); /* lets the program work ahead */
    stream->file = fdopen(ends[0], "r");
    stream->program_errors = stream->file ? memfd_create("errors", MFD_CLOEXEC) : -1;
    int problem = stream->program_errors < 0 ? errno : 0;
    posix_spawn_file_actions_t actions;
    posix_spawn_file_actions_init(&actions);
    if (!problem &&
        !(problem = posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO)) &&
        !(problem =
              posix_spawn_file_actions_adddup2(&actions, stream->program_errors, STDERR_FILENO)))
        problem = posix_spawn(&stream->program, *arguments, &actions, NULL, arguments, environ);
    posix_spawn_file_actions_destroy(&actions);
    close(ends[1]);
    if (!stream->file)
        close(ends[0]);
    if (!problem)
        return BT_OK;
    stream->program = 0;
    if (stream->program_errors >= 0)
        close(stream->program_errors);
    return BT_FAIL(err, BT_FAILED, "cannot run %s to read %s: %s", *arguments, path,
                   strerror(problem));
}

static bt_status await_program(bt_stream *stream, bt_error *err)
{
    int status = -1;
    while (waitpid(stream->program, &status, 0) < 0 && errno == EINTR)
        continue;
    stream->program = 0;
    char message[BT_ERROR_MESSAGE_MAX / 2] = "";
    if (pread(stream->program_errors, message, sizeof message - 1, 0) <= 0)
        snprintf(message, sizeof message, "its reader died (%s); fetch the file again",
                 WIFSIGNALED(status) ? strsignal(WTERMSIG(status)) : "with no message");
    close(stream->program_errors);
    message[strcspn(message, "\n")] = '\0';
    bool is_bad_input = WIFEXITED(status)
                            ? WEXITSTATUS(status) == BT_EXIT_BAD_INPUT
                            : WTERMSIG(status) == SIGSEGV || WTERMSIG(status) == SIGABRT;
    return status ? BT_FAIL(err, is_bad_input ? BT_BAD_INPUT : BT_FAILED, "%s: %s", stream->path,
                            message)
                  : BT_OK;
}

void bt_stream_close(bt_stream *stream)
{
    if (!stream)
        return;
    if (stream->program) {
        kill(stream->program, SIGKILL);
        await_program(stream, &(bt_error){0});
    }
    if (stream->file)
        fclose(stream->file);
    inflateEnd(&stream->gzip);
    ZSTD_freeDStream(stream->zstd);
    free(stream);
}

static bt_status read_file(bt_stream *stream, void *bytes, size_t size, size_t *got, bt_error *err)
{
    *got = 0;
    do {
        clearerr(stream->file);
        *got += fread((char *)bytes + *got, 1, size - *got, stream->file);
    } while (ferror(stream->file) && errno == EINTR);
    if (ferror(stream->file))
        return BT_FAIL(err, BT_FAILED, "cannot read %s: %m", stream->path);
    return stream->program && *got < size ? await_program(stream, err) : BT_OK;
}

static bt_status refuse(const bt_stream *stream, const char *cause, bt_error *err)
{
    return BT_FAIL(err, BT_BAD_INPUT, "%s: the %s data is damaged (%s); fetch the file again",
                   stream->path, stream->compression, cause);
}

static bt_status decompress_gzip(bt_stream *stream, ZSTD_outBuffer *output, bt_error *err)
{
    z_stream *gzip = &stream->gzip;
    if (stream->between_frames)
        inflateReset(gzip);
    gzip->next_in = stream->compressed + stream->input.pos;
    gzip->avail_in = (uInt)(stream->input.size - stream->input.pos);
    gzip->next_out = (Bytef *)output->dst + output->pos;
    gzip->avail_out = (uInt)(output->size - output->pos);
    int result = inflate(gzip, Z_NO_FLUSH);
    stream->input.pos = stream->input.size - gzip->avail_in;
    output->pos = output->size - gzip->avail_out;
    stream->between_frames = result == Z_STREAM_END;
    if (result == Z_OK || result == Z_STREAM_END || result == Z_BUF_ERROR)
        return BT_OK;
    return refuse(stream, gzip->msg ? gzip->msg : zError(result), err);
}

static bt_status decompress_zstd(bt_stream *stream, ZSTD_outBuffer *output, bt_error *err)
{
    size_t result = ZSTD_decompressStream(stream->zstd, output, &stream->input);
    stream->between_frames = result == 0;
    if (ZSTD_getErrorCode(result) == ZSTD_error_frameParameter_windowTooLarge)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "%s needs a zstd window above the limit of 128 MiB; pack it again with "
                       "`zstd -dc --long=31 OLD | zstd -o NEW`",
                       stream->path);
    return ZSTD_isError(result) ? refuse(stream, ZSTD_getErrorName(result), err) : BT_OK;
}

bt_status bt_stream_read(bt_stream *stream, void *bytes, size_t size, size_t *got, bt_error *err)
{
    if (!stream->compression)
        return read_file(stream, bytes, size, got, err);
    ZSTD_outBuffer output = {bytes, size, 0};
    for (*got = 0; *got < size; *got = output.pos) {
        if (stream->input.pos == stream->input.size) {
            stream->input = (ZSTD_inBuffer){.src = stream->compressed};
            BT_TRY(err, read_file(stream, stream->compressed, COMPRESSED_BYTES, &stream->input.size,
                                  err));
        }
        if (stream->input.size == 0 && stream->between_frames)
            break;
        BT_TRY(err, (stream->zstd ? decompress_zstd : decompress_gzip)(stream, &output, err));
        if (stream->input.size == 0 && output.pos == *got && !stream->between_frames)
            return refuse(stream, "it ends too early", err);
    }
    return BT_OK;
}

const char *bt_stream_compression(const bt_stream *stream)
{
    return stream->compression;
}

int64_t bt_stream_consumed(const bt_stream *stream)
{
    off_t offset = ftello(stream->file);
    return offset < 0 ? 0 : offset;
}
