/* Matrices reach their owners one mesh axis at a time. Along an axis of n ranks they go in batches
 * of n, and one all-to-all gives each rank one matrix of the batch. So a round of matrices costs
 * the traffic of a single all-gather. */
#include "train/matrix_layout.h"

#include "ops/collective.h"

enum { LEVELS = 3 };

typedef struct {
    bt_axis axis;
    int ranks;
    enum { REPLICATES, CUTS_FLAT, CUTS_DIM } kind;
    int64_t piece, joined; /* the elements that a rank sends of a matrix, and that its owner gets */
} level;

static bt_shape flat(int64_t elements)
{
    return BT_DIMS({elements, BT_ROLE_NONE});
}

static int64_t elements_of(const bt_graph *g, bt_value x)
{
    return bt_shape_elements(&bt_type_of(g, x)->shape);
}

bt_matrix_layout bt_matrix_layout_of(const bt_store *store, const bt_bucket *bucket)
{
    const bt_shard_extent *extent = &store->parameters.items[bucket->parameter].io.extent;
    bt_matrix_layout m = {&store->mesh,
                          bucket->replicas,
                          bt_bucket_is_sharded(store, bucket, BT_SLOT_MASTER),
                          store->compute_dtype,
                          bt_shard_extent_shape(extent),
                          .whole = extent->whole};
    const int experts = bt_shape_find(&m.whole, BT_ROLE_EXPERT);
    if (experts >= 0)
        m.whole.dims[experts] = m.part.dims[experts];
    m.layout = bt_layout_by_roles(m.mesh, &m.whole, BT_BIT(BT_AXIS_TENSOR));
    return m;
}

bt_value bt_matrix_gather(bt_graph *g, const bt_matrix_layout *m, bt_value shard)
{
    bt_value x = bt_cast(g, shard, m->dtype);
    if (m->is_sharded)
        x = bt_gather_shards(g, m->mesh, m->replicas, x, flat(bt_shape_elements(&m->part)));
    return bt_layout_convert(g, m->mesh, bt_reshape(g, x, m->part), &m->whole, m->layout, BT_WHOLE);
}

bt_value bt_matrix_shard(bt_graph *g, const bt_matrix_layout *m, bt_value matrix)
{
    bt_value x = bt_layout_convert(g, m->mesh, matrix, &m->whole, BT_WHOLE, m->layout);
    x = bt_reshape(g, x, flat(bt_shape_elements(&m->part)));
    return m->is_sharded ? bt_take_shard(g, m->mesh, m->replicas, &bt_op_own_part, x) : x;
}

static bt_shape part_of_tensor_rank(const bt_matrix_layout *m, int index)
{
    bt_mesh mesh = *m->mesh;
    mesh.rank = bt_mesh_rank_at(&mesh, BT_AXIS_TENSOR, index);
    return bt_layout_shape(&mesh, &m->whole, m->layout);
}

/* From the outermost, so that a group of HSDP gathers only the matrices that it is to work on. */
static level level_at(const bt_matrix_layout *m, int index)
{
    const bt_axis axes[LEVELS] = {BT_AXIS_REPLICATE, m->replicas, BT_AXIS_TENSOR};
    level l = {axes[index], bt_mesh_size(m->mesh, axes[index]), REPLICATES,
               .joined = bt_shape_elements(index == 2 ? &m->whole : &m->part)};
    if (index == 0 && m->is_sharded)
        l.joined = bt_ceil_div(l.joined, bt_mesh_size(m->mesh, m->replicas));
    l.piece = bt_ceil_div(l.joined, l.ranks);
    if (index == 1 && m->is_sharded)
        l.kind = CUTS_FLAT;
    if (index == 2 && m->layout.along[BT_AXIS_TENSOR] >= 0) {
        const bt_shape largest = part_of_tensor_rank(m, 0);
        l.kind = CUTS_DIM;
        l.piece = bt_shape_elements(&largest);
    }
    return l;
}

int bt_matrix_holders(const bt_matrix_layout *m)
{
    int holders = 1;
    for (int i = 0; i < LEVELS; i++)
        holders *= level_at(m, i).ranks;
    return holders;
}

int bt_matrix_holder_index(const bt_matrix_layout *m)
{
    int index = 0;
    for (int i = LEVELS; i-- > 0;)
        index = index * level_at(m, i).ranks + bt_mesh_index(m->mesh, level_at(m, i).axis);
    return index;
}

/* Cuts a vector short, or pads it with zeros. */
static bt_value resize(bt_graph *g, bt_value x, int64_t elements)
{
    const int64_t missing = elements - elements_of(g, x);
    if (missing <= 0)
        return bt_slice(g, x, 0, 0, elements);
    return bt_concatenate(g, x, bt_full(g, bt_dtype_of(g, x), flat(missing), 0), 0);
}

static bt_value join_pieces(bt_graph *g, const bt_value *vectors, int count, int64_t piece)
{
    if (count == 1)
        return resize(g, *vectors, piece);
    const bt_value first = join_pieces(g, vectors, count / 2, piece);
    return bt_concatenate(g, first, join_pieces(g, vectors + count / 2, count - count / 2, piece),
                          0);
}

static void cut_pieces(bt_graph *g, bt_value x, int count, int64_t piece, bt_value *vectors)
{
    if (count == 1) {
        *vectors = resize(g, x, piece);
        return;
    }
    const bt_parts parts = bt_cut(g, x, 0, count / 2 * piece);
    cut_pieces(g, parts.first, count / 2, piece, vectors);
    cut_pieces(g, parts.rest, count - count / 2, piece, vectors + count / 2);
}

/* From the pieces of `count` tensor ranks, in a row, to their parts joined along the sharded dim.
 */
static bt_value assemble(bt_graph *g, const bt_matrix_layout *m, const level *l, bt_value pieces,
                         int first, int count)
{
    if (count == 1) {
        const bt_shape part = part_of_tensor_rank(m, first);
        return bt_reshape(g, resize(g, pieces, bt_shape_elements(&part)), part);
    }
    const bt_parts parts = bt_cut(g, pieces, 0, count / 2 * l->piece);
    const bt_value front = assemble(g, m, l, parts.first, first, count / 2);
    const bt_value back = assemble(g, m, l, parts.rest, first + count / 2, count - count / 2);
    return bt_concatenate(g, front, back, m->layout.along[BT_AXIS_TENSOR]);
}

static bt_value disassemble(bt_graph *g, const bt_matrix_layout *m, const level *l, bt_value x,
                            int first, int count)
{
    if (count == 1)
        return resize(g, bt_reshape(g, x, flat(elements_of(g, x))), l->piece);
    const int dim = m->layout.along[BT_AXIS_TENSOR];
    int64_t size = 0;
    for (int index = first; index < first + count / 2; index++)
        size += part_of_tensor_rank(m, index).dims[dim].size;
    const bt_parts parts = bt_cut(g, x, dim, size);
    const bt_value front = disassemble(g, m, l, parts.first, first, count / 2);
    return bt_concatenate(
        g, front, disassemble(g, m, l, parts.rest, first + count / 2, count - count / 2), 0);
}

static bt_value all_to_all(bt_graph *g, const bt_matrix_layout *m, const level *l, bt_value x,
                           int64_t elements)
{
    return bt_communicate(
        g, m->mesh, (bt_collective){&bt_op_all_to_all, l->axis, .scattered = 0, .gathered = 0}, x,
        flat(elements));
}

static bt_value batch_to_owners(bt_graph *g, const bt_matrix_layout *m, const level *l,
                                const bt_value *batch, int count)
{
    if (l->kind == REPLICATES)
        return batch[BT_MIN(bt_mesh_index(m->mesh, l->axis), count - 1)];
    const bt_value sent = resize(g, join_pieces(g, batch, count, l->piece), l->ranks * l->piece);
    if (l->kind == CUTS_FLAT)
        return all_to_all(g, m, l, sent, l->joined);
    const bt_value pieces = all_to_all(g, m, l, sent, l->ranks * l->piece);
    return bt_reshape(g, assemble(g, m, l, pieces, 0, l->ranks), flat(l->joined));
}

bt_value bt_matrices_to_owners(bt_graph *g, const bt_matrix_layout *m, bt_value *shards, int count)
{
    for (int i = 0; i < count; i++)
        shards[i] = bt_cast(g, shards[i], m->dtype);
    for (int index = 0; index < LEVELS; index++) {
        const level l = level_at(m, index);
        for (int first = 0; first < count; first += l.ranks)
            shards[first / l.ranks] =
                batch_to_owners(g, m, &l, shards + first, BT_MIN(l.ranks, count - first));
        count = (int)bt_ceil_div(count, l.ranks);
    }
    return bt_reshape(g, *shards, m->whole);
}

/* From this rank's piece of an owner's matrix to what it holds of that matrix. */
static bt_value complete(bt_graph *g, const bt_matrix_layout *m, const level *l, bt_value piece)
{
    if (l->kind == REPLICATES)
        return bt_gather_shards(g, m->mesh, l->axis, piece, flat(l->joined));
    return l->kind == CUTS_DIM ? resize(g, piece, bt_shape_elements(&m->part)) : piece;
}

static int outermost_level(const bt_matrix_layout *m)
{
    int index = 0;
    while (index + 1 < LEVELS && level_at(m, index).ranks == 1)
        index++;
    return index;
}

void bt_matrices_from_owners(bt_graph *g, const bt_matrix_layout *m, bt_value own, int count,
                             bt_value *pending)
{
    int counts[LEVELS + 1] = {count};
    for (int index = 0; index < LEVELS; index++)
        counts[index + 1] = (int)bt_ceil_div(counts[index], level_at(m, index).ranks);
    *pending = bt_reshape(g, own, flat(bt_shape_elements(&m->whole)));
    const int outermost = outermost_level(m);
    for (int index = LEVELS - 1; index >= outermost; index--) {
        const level l = level_at(m, index);
        for (int batch = counts[index + 1]; batch-- > 0;) {
            const int first = batch * l.ranks;
            bt_value x = pending[batch];
            if (l.kind == CUTS_DIM)
                x = disassemble(g, m, &l, bt_reshape(g, x, m->whole), 0, l.ranks);
            cut_pieces(g, all_to_all(g, m, &l, x, l.ranks * l.piece),
                       BT_MIN(l.ranks, counts[index] - first), l.piece, pending + first);
        }
        for (int i = 0; index > outermost && i < counts[index]; i++)
            pending[i] = complete(g, m, &l, pending[i]);
    }
}

bt_value bt_matrix_arrive(bt_graph *g, const bt_matrix_layout *m, bt_value pending)
{
    const level l = level_at(m, outermost_level(m));
    return complete(g, m, &l, pending);
}
