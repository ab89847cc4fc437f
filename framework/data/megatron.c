#include "data/megatron.h"

#include <string.h>

#include "base/array.h"

enum { INDEX_VERSION = 1 };

/* Then come each sequence's length (int32), each one's offset (int64), and the documents. */
typedef struct __attribute__((packed)) {
    char magic[9];
    uint64_t version;
    uint8_t type;
    uint64_t sequences, documents;
} index_header;

/* By the header's code. Forks disagree on 6 and 7, which are floats in all of them. */
static const struct {
    int width;
    bool is_signed;
} types[] = {[1] = {1, false}, {1, true}, {2, true}, {4, true}, {8, true}, [8] = {2, false}};

bt_path bt_megatron_partner(const char *path)
{
    const char *suffix = strrchr(path, '.');
    bool is_index = suffix && strcmp(suffix, ".idx") == 0;
    if (!is_index && (!suffix || strcmp(suffix, ".bin") != 0))
        return (bt_path){0};
    return bt_path_format("%.*s.%s", (int)(suffix - path), path, is_index ? "bin" : "idx");
}

/* Sequences lie back to back, so the last one says how many ids there are. */
static bt_status parse_index(const bt_mapping *index, bt_token_file *file, bt_error *err)
{
    index_header header = {0};
    if (index->size >= sizeof header)
        memcpy(&header, index->bytes, sizeof header);
    if (memcmp(header.magic, BT_MEGATRON_MAGIC, sizeof BT_MEGATRON_MAGIC) != 0 ||
        header.version != INDEX_VERSION || header.sequences > index->size ||
        header.documents > index->size ||
        sizeof header + 12 * header.sequences + 8 * header.documents > index->size)
        return BT_FAIL(err, BT_BAD_INPUT, "its Megatron .idx is damaged; copy both files again");
    if (header.type >= BT_COUNT(types) || !types[header.type].width)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "its Megatron .idx has type code %d, which is no integer; token ids are",
                       header.type);
    file->width = types[header.type].width;
    file->is_signed = types[header.type].is_signed;
    uint32_t length = 0;
    uint64_t offset = 0;
    const unsigned char *lengths = index->bytes + sizeof header;
    if (header.sequences) {
        memcpy(&length, lengths + 4 * (header.sequences - 1), sizeof length);
        memcpy(&offset, lengths + 4 * header.sequences + 8 * (header.sequences - 1), sizeof offset);
    }
    file->count = (int64_t)(offset / file->width + length);
    return bt_token_file_place(file, 0, file->mapping.size, err);
}

bt_status bt_megatron_open(const char *path, bt_token_file *file, bt_error *err)
{
    bt_path partner = bt_megatron_partner(path);
    if (!bt_file_exists(partner.text))
        return BT_FAIL(err, BT_BAD_INPUT,
                       "this Megatron index must be NAME.idx, with its NAME.bin beside it");
    bool is_index = strcmp(strrchr(path, '.'), ".idx") == 0;
    bt_mapping index;
    BT_TRY(err, bt_file_map(is_index ? partner.text : path, &file->mapping, err));
    BT_TRY(err, bt_file_map(is_index ? path : partner.text, &index, err));
    bt_status status = parse_index(&index, file, err);
    bt_file_unmap(&index);
    return status;
}
