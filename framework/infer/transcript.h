/* The text of tokens as they come: whole characters, with U+FFFD for bytes that form none, up to
 * the first stop string. */
#ifndef BT_INFER_TRANSCRIPT_H
#define BT_INFER_TRANSCRIPT_H

#include "data/text.h"

enum { BT_MAX_STOPS = 16, BT_MAX_STOP_BYTES = 256 };

/* The strings are borrowed, and none is empty. */
typedef struct {
    int count;
    const char *strings[BT_MAX_STOPS];
} bt_stops;

/* Start it as {0}, and free its text. */
typedef struct {
    bt_text text;
    size_t settled; /* the text before this stays; the rest may be the start of a stop string */
    bool stopped;
    char partial[4];
    size_t partial_length;
} bt_transcript;

/* Both are false when memory runs out. Ending settles all that is left. */
bool bt_transcript_add(bt_transcript *t, const char *bytes, size_t length, const bt_stops *stops);
bool bt_transcript_end(bt_transcript *t);

#endif
