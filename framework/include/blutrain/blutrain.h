/* All of the library. Build with: cc program.c $(pkg-config --cflags --libs blutrain) */
#ifndef BLUTRAIN_BLUTRAIN_H
#define BLUTRAIN_BLUTRAIN_H

#include "blutrain/eager.h"
#include "blutrain/model.h"
#include "blutrain/nn.h"
#include "blutrain/objective.h"
#include "blutrain/signals.h"

#endif
