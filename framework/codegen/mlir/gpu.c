/* A generated GPU kernel keeps a row in the registers of `row_threads` threads, and a block takes
 * `block_rows` rows at a time. A thread stays with its columns, so its sums over the rows stay in
 * registers too. Threads past an edge read the last row or vector again, are masked out of
 * reductions, and store nothing. */
#include "codegen/mlir/writer.h"

enum {
    LANES_MAX = 8,
    WARP = 32,
    BLOCK_THREADS = 256,
    ROW_THREADS_MAX = 512,
    THREAD_ELEMENTS = 24,  /* of each tensor; more would lower the occupancy too far */
    ROW_REGISTERS = 120,   /* of a thread's 128, for its elements of all the tensors */
    MULTIPROCESSORS = 132, /* fixed, since the order of the sums follows from it */
    VECTORS_MAX = 32,
};

static int power_of_two_for(int64_t count, int most)
{
    int power = 1;
    while (power < count && power < most)
        power *= 2;
    return power;
}

bt_tiling bt_gpu_tiling(const bt_region *region)
{
    bt_tiling t = {region->rows,
                   .lanes = (int)BT_MIN(region->columns & -region->columns, LANES_MAX),
                   .vectors = 1};
    int64_t vectors = region->columns / t.lanes;
    t.row_threads = power_of_two_for(vectors, WARP);
    if (bt_region_reduces(region)) {
        while (t.row_threads < ROW_THREADS_MAX &&
               region->columns > (int64_t)t.row_threads * THREAD_ELEMENTS)
            t.row_threads *= 2;
        t.vectors = (int)bt_ceil_div(vectors, t.row_threads);
    }
    while (!bt_region_reduces(region) && t.row_threads < BLOCK_THREADS &&
           vectors % (2L * t.row_threads) == 0)
        t.row_threads *= 2;
    t.block_rows = BT_MAX(1, BLOCK_THREADS / t.row_threads);
    t.tiles = (int)bt_ceil_div(vectors, (int64_t)t.row_threads * t.vectors);
    t.parts = bt_ceil_div(t.rows, t.block_rows);
    /* Two blocks of a kernel that reduces rows fill an SM's registers. */
    int blocks = MULTIPROCESSORS * (bt_region_reduces(region) ? 2 : 6);
    if (bt_region_sums_rows(region))
        t.parts = bt_ceil_div(t.parts, bt_ceil_div(t.parts * t.tiles, blocks));
    return t;
}

typedef struct {
    bt_writer *w;
    bt_ssa thread, x, y, part; /* x counts along a row, and y the block's rows */
    bt_ssa columns[VECTORS_MAX], inside[VECTORS_MAX];
    bt_ssa sums[BT_GENERATED_OUTPUTS][VECTORS_MAX];
    bt_spot spots[VECTORS_MAX];
} kernel;

static bt_ssa on_index(bt_writer *w, const char *name, bt_ssa a, int64_t number)
{
    return bt_define(w, "arith.%s $, $ : i64", name, a, bt_index(w, number));
}

static bt_ssa both(bt_writer *w, bt_ssa a, bt_ssa b)
{
    return bt_define(w, "arith.andi $, $ : i1", a, b);
}

static bt_ssa select_real(bt_writer *w, bt_ssa condition, bt_ssa a, bt_ssa b)
{
    return bt_define(w, "arith.select $, $, $ : !real", condition, a, b);
}

static bt_ssa special_register(bt_writer *w, const char *name, int64_t end)
{
    bt_ssa id = bt_define(w, "arith.extui $ : i32 to i64",
                          bt_define(w, "nvvm.read.ptx.sreg.%s.x : i32", name));
    return on_index(w, "andi", id, end - 1); /* tells LLVM its range */
}

static bt_ssa shared_address(bt_writer *w, bt_ssa index, const char *type)
{
    return bt_define(
        w, "llvm.getelementptr inbounds %%shared[$] : (!llvm.ptr<3>, i64) -> !llvm.ptr<3>, %s",
        index, type);
}

/* Every thread stores its value in shared memory, and gets the reduction of `count` of them,
 * `stride` threads apart. */
static bt_ssa reduce_in_shared_memory(const kernel *k, bt_function function, bt_ssa own,
                                      bt_ssa first, int count, int stride, const char *type)
{
    bt_writer *w = k->w;
    bt_say(w, "  llvm.store $, $ : %s, !llvm.ptr<3>\n  nvvm.barrier0", own,
           shared_address(w, k->thread, type), type);
    bt_ssa result = 0;
    for (int i = 0; i < count; i++) {
        bt_ssa address = shared_address(w, on_index(w, "addi", first, (int64_t)i * stride), type);
        bt_ssa x = bt_define(w, "llvm.load $ : !llvm.ptr<3> -> %s", address, type);
        result =
            i == 0 ? x
                   : bt_define(w, "arith.%s $, $ : %s",
                               function == BT_FUNCTION_ADD ? "addf" : "maximumf", result, x, type);
    }
    bt_say(w, "  nvvm.barrier0");
    return result;
}

static bt_ssa reduce_row(kernel *k, const bt_step *step)
{
    bt_writer *w = k->w;
    const int threads = w->tiling.row_threads;
    bt_ssa identity = bt_reduce_identity(w, step->function), own = 0;
    for (int v = 0; v < w->tiling.vectors; v++) {
        bt_ssa x = select_real(w, k->inside[v], bt_write_step(w, &k->spots[v], step->operands[0]),
                               identity);
        own = v == 0 ? x : bt_write_function(w, step->function, own, x, 0);
    }
    own = bt_reduce_lanes(w, step->function, own);
    for (int distance = 1; distance < BT_MIN(threads, WARP); distance *= 2) {
        bt_ssa other = bt_define(w, "nvvm.shfl.sync bfly %%all, $, $, %%last_lane : f32 -> f32",
                                 own, bt_define(w, "arith.constant %d : i32", distance));
        own = bt_define(w, "arith.%s $, $ : f32",
                        step->function == BT_FUNCTION_ADD ? "addf" : "maximumf", own, other);
    }
    if (threads > WARP)
        own = reduce_in_shared_memory(k, step->function, own, on_index(w, "muli", k->y, threads),
                                      threads / WARP, WARP, "f32");
    return bt_splat(w, own);
}

static bool would_spill(const bt_writer *w)
{
    const bt_region *r = w->region;
    int tensors = 0;
    for (int i = 0; i < r->input_count; i++)
        tensors += r->formula.steps[r->inputs[i].step].varies;
    for (int i = 0; i < r->output_count; i++)
        tensors += r->outputs[i].span == BT_PER_COLUMN;
    return tensors * w->tiling.vectors * w->tiling.lanes > ROW_REGISTERS;
}

/* Rematerialisation: only the row's own inputs stay in registers across a reduction. Per-column
 * inputs are loaded again from the cache, and what follows from them is computed again. */
static void keep_only_row_inputs(kernel *k)
{
    const bt_region *r = k->w->region;
    for (int v = 0; v < k->w->tiling.vectors; v++) {
        for (bt_step_id id = 1; id <= r->formula.count; id++) {
            const bt_step *step = &r->formula.steps[id];
            if (step->kind != BT_STEP_INPUT || r->inputs[step->input].span != BT_PER_ELEMENT)
                k->spots[v].steps[id] = 0;
        }
    }
}

static void write_row(kernel *k, bt_ssa is_a_row)
{
    bt_writer *w = k->w;
    const bt_region *r = w->region;
    for (int v = 0; v < w->tiling.vectors; v++) {
        k->spots[v].column = k->columns[v];
        for (int i = 0; i < r->input_count; i++)
            bt_write_step(w, &k->spots[v], r->inputs[i].step);
    }
    for (bt_step_id id = 1; id <= r->formula.count; id++) {
        const bt_step *step = &r->formula.steps[id];
        if (step->kind == BT_STEP_REDUCE)
            w->fixed[id] = reduce_row(k, step);
        else if (!step->varies)
            bt_write_step(w, NULL, id);
        if (step->kind == BT_STEP_REDUCE && would_spill(w))
            keep_only_row_inputs(k);
    }
    for (int v = 0; v < w->tiling.vectors; v++) {
        for (int i = 0; i < r->output_count; i++) {
            bt_ssa x = bt_write_step(w, &k->spots[v], r->outputs[i].step);
            if (r->outputs[i].span == BT_PER_COLUMN)
                k->sums[i][v] = select_real(
                    w, is_a_row, bt_write_function(w, BT_FUNCTION_ADD, k->sums[i][v], x, 0),
                    k->sums[i][v]);
        }
        bt_say(w, "  scf.if $ {", both(w, is_a_row, k->inside[v]));
        bt_write_outputs(w, &k->spots[v], BT_PER_ELEMENT);
        bt_say(w, "  }");
    }
    bt_say(w, "  scf.if $ {", both(w, is_a_row, on_index(w, "cmpi eq,", k->columns[0], 0)));
    bt_write_outputs(w, NULL, BT_PER_ROW);
    bt_say(w, "  }");
}

/* The sums as a branch's operands, or under new names as its block's arguments. */
static void list_sums(kernel *k, bool as_arguments)
{
    bt_writer *w = k->w;
    int count = 0;
    for (int i = 0; i < w->region->output_count; i++) {
        for (int v = 0; w->region->outputs[i].span == BT_PER_COLUMN && v < w->tiling.vectors;
             v++, count++) {
            k->sums[i][v] = as_arguments ? ++w->last : k->sums[i][v];
            fprintf(w->file, as_arguments ? ", %%v%d: !real" : ", %%v%d", k->sums[i][v]);
        }
    }
    fputs(as_arguments ? "" : " : i64", w->file);
    while (!as_arguments && count-- > 0)
        fputs(", !real", w->file);
}

/* Every thread of a block runs the same number of iterations, since the loop has barriers. */
static void write_rows(kernel *k)
{
    bt_writer *w = k->w;
    bt_ssa zero = bt_real_number(w, 0);
    for (int i = 0; i < BT_GENERATED_OUTPUTS; i++)
        for (int v = 0; v < VECTORS_MAX; v++)
            k->sums[i][v] = zero;
    fprintf(w->file, "  cf.br ^rows(%%v%d", k->part);
    list_sums(k, false);
    bt_ssa group = ++w->last;
    fprintf(w->file, ")\n^rows(%%v%d: i64", group);
    list_sums(k, true);
    bt_say(w, "):");

    bt_ssa row = bt_index_at(w, group, w->tiling.block_rows, k->y);
    w->row = bt_define(w, "arith.minui $, %%last_row : i64", row);
    write_row(k, bt_define(w, "arith.cmpi ult, $, %%rows : i64", row));
    if (!bt_region_sums_rows(w->region))
        return;
    group = bt_define(w, "arith.addi $, %%parts : i64", group);
    bt_ssa more = bt_define(w, "arith.cmpi ult, $, %%rows : i64",
                            on_index(w, "muli", group, w->tiling.block_rows));
    fprintf(w->file, "  cf.cond_br %%v%d, ^rows(%%v%d", more, group);
    list_sums(k, false);
    bt_say(w, "), ^sums\n^sums:");
}

static void store_sums(const kernel *k)
{
    bt_writer *w = k->w;
    const bt_tiling *t = &w->tiling;
    for (int i = 0; i < w->region->output_count; i++) {
        for (int v = 0; w->region->outputs[i].span == BT_PER_COLUMN && v < t->vectors; v++) {
            bt_ssa sum = k->sums[i][v];
            if (t->block_rows > 1)
                sum = reduce_in_shared_memory(k, BT_FUNCTION_ADD, sum, k->x, t->block_rows,
                                              t->row_threads, "!real");
            bt_say(w, "  scf.if $ {", both(w, k->inside[v], on_index(w, "cmpi eq,", k->y, 0)));
            bt_write_store(w, BT_GENERATED_INPUTS + i, BT_F32,
                           bt_index_at(w, k->part, w->region->columns, k->columns[v]), false, sum);
            bt_say(w, "  }");
        }
    }
}

static void find_place(kernel *k, int threads)
{
    bt_writer *w = k->w;
    const bt_tiling *t = &w->tiling;
    bt_ssa block = special_register(w, "ctaid", 1L << 31);
    k->thread = special_register(w, "tid", threads);
    k->x = on_index(w, "remui", k->thread, t->row_threads);
    k->y = on_index(w, "divui", k->thread, t->row_threads);
    k->part = on_index(w, "divui", block, t->tiles);
    bt_ssa first = bt_index_at(w, on_index(w, "remui", block, t->tiles), t->row_threads, k->x);
    int64_t vectors = w->region->columns / t->lanes;
    for (int v = 0; v < t->vectors; v++) {
        bt_ssa vector = on_index(w, "addi", first, (int64_t)v * t->row_threads);
        k->inside[v] = on_index(w, "cmpi ult,", vector, vectors);
        k->columns[v] = on_index(w, "muli", on_index(w, "minui", vector, vectors - 1), t->lanes);
    }
}

void bt_write_gpu_kernel(bt_writer *w)
{
    kernel k = {.w = w};
    int threads = w->tiling.row_threads * w->tiling.block_rows;
    bt_say(w,
           "llvm.mlir.global internal @shared() {addr_space = 3 : i32, alignment = 32} : "
           "!llvm.array<%d x f32>",
           BT_MAX(threads, BLOCK_THREADS * w->tiling.lanes));
    fputs("llvm.func @kernel(", w->file);
    for (int i = 0; i < BT_GENERATED_TENSORS; i++)
        fprintf(w->file, "%%t%d: !llvm.ptr<1>, ", i);
    bt_say(w,
           "%%rows: i64, %%parts: i64)\n    attributes {nvvm.kernel, nvvm.maxntid = array<i32: "
           "%d>, nvvm.minctasm = %d : i32} {",
           threads, ROW_THREADS_MAX / threads);
    bt_say(w, "  %%shared = llvm.mlir.addressof @shared : !llvm.ptr<3>");
    bt_say(w, "  %%all = arith.constant -1 : i32\n  %%last_lane = arith.constant %d : i32",
           WARP - 1);
    bt_say(w, "  %%last_row = arith.subi %%rows, $ : i64", bt_index(w, 1));
    find_place(&k, threads);
    write_rows(&k);
    store_sums(&k);
    bt_say(w, "  llvm.return\n}");
}
