/* The chunked delta rule on Hopper, for bf16 heads of up to 128 columns, in the notation of
 * kernels/delta_rule/tasks.h. Matmuls take bf16 operands; the state, T's inversion and all sums are
 * in fp32. As many lines go at once, in a wave, as the portable kernels' workspace holds. */
#include <algorithm>

#include "kernels/cuda/attention/hopper.cuh"
#include "kernels/cuda/sm90/delta_rule/entry.cuh"
#include "kernels/cuda/sm90/delta_rule/gradients.cuh"
#include "kernels/cuda/sm90/delta_rule/prepare.cuh"
#include "kernels/cuda/sm90/delta_rule/scan.cuh"

namespace bt::sm90::delta_rule
{
namespace
{

int64_t records_of_a_line(const bt_delta_rule_args &args)
{
    return bt_ceil_div(args.sequence, CHUNK) * args.group;
}

int64_t fitting_lines(const bt_delta_rule_backward_args &args, bool backward)
{
    const size_t bytes = backward ? bt_delta_rule_backward_workspace(&args, BT_TARGET_CUDA)
                                  : bt_delta_rule_workspace(&args.forward, BT_TARGET_CUDA);
    return (bytes - TILE_ALIGNMENT) /
           (records_of_a_line(args.forward) * (sizeof(Prepared) + 2 * backward * sizeof(Scanned)));
}

bt_fault describe(Parameters &parameters, bool backward)
{
    const bt_delta_rule_backward_args &all = parameters.args;
    const bt_delta_rule_args &args = all.forward;
    bt_attention_args sizes = {};
    sizes.type = args.type, sizes.batch = args.batch, sizes.heads = args.heads,
    sizes.group = args.group;
    sizes.sequence = sizes.key_sequence = args.sequence;
    sizes.width = args.width, sizes.value_width = args.value_width;
    BT_PASS_FAULT(map_heads(&parameters.q, sizes, bt_like_k(&sizes, args.q), 1));
    BT_PASS_FAULT(map_heads(&parameters.k, sizes, bt_like_k(&sizes, args.k), 1));
    BT_PASS_FAULT(map_heads(&parameters.v, sizes, bt_like_v(&sizes, args.v), args.group));
    BT_PASS_FAULT(map_heads(&parameters.out, sizes,
                            bt_like_out(&sizes, backward ? all.d_out : args.out), args.group));
    if (!backward)
        return nullptr;
    BT_PASS_FAULT(map_heads(&parameters.dq, sizes, bt_like_k(&sizes, all.dq), 1, Use::RESULT));
    return map_heads(&parameters.dk, sizes, bt_like_k(&sizes, all.dk), 1, Use::RESULT);
}

template <typename Storage>
bt_fault start(void (*kernel)(Parameters), dim3 grid, int warpgroups, const Parameters &parameters,
               const bt_launch *launch)
{
    static_assert(sizeof(Storage) <= 227 << 10, "more shared memory than a block can have");
    BT_PASS_FAULT(allow_shared_bytes(kernel, sizeof(Storage)));
    kernel<<<grid, warpgroups * WARPGROUP, sizeof(Storage), stream_of(launch)>>>(parameters);
    return launch_fault();
}

bt_fault run_wave(const Parameters &parameters, int lines, bool backward, const bt_launch *launch)
{
    const int heads = lines * parameters.args.forward.group;
    BT_PASS_FAULT(
        start<PrepareStorage>(prepare_kernel, heads * parameters.chunks, 1, parameters, launch));
    if (!backward)
        return start<ScanStorage>(output_kernel, heads, HALVES, parameters, launch);
    BT_PASS_FAULT(start<ScanStorage>(scans_kernel, dim3(heads, 2), HALVES, parameters, launch));
    return start<GradientStorage>(gradients_kernel, lines * parameters.chunks, 2, parameters,
                                  launch);
}

} // namespace

bool serves(const bt_delta_rule_backward_args &all, bool backward, const bt_launch *launch)
{
    const bt_delta_rule_args &args = all.forward;
    const bool results =
        backward ? copyable(all.dq) && copyable(all.dk) && copyable(all.dv) && aligned(all.d_out)
                 : aligned(args.out);
    return launch->hopper && args.type == BT_REAL_BF16 &&
           std::max(args.width, args.value_width) <= WIDTH &&
           (args.width | args.value_width) % 8 == 0 && copyable(args.q) && copyable(args.k) &&
           copyable(args.v) && results && fitting_lines(all, backward) > 0;
}

bt_fault run(const bt_delta_rule_backward_args &args, bool backward, const bt_launch *launch)
{
    const int64_t all = args.forward.batch * args.forward.heads;
    const int64_t lines = bt_ceil_div(all, bt_ceil_div(all, fitting_lines(args, backward)));
    const int64_t records = lines * records_of_a_line(args.forward);
    Parameters parameters = {};
    parameters.args = args;
    parameters.chunks = bt_ceil_div(args.forward.sequence, CHUNK);
    parameters.prepared = reinterpret_cast<Prepared *>(
        bt_round_up(reinterpret_cast<intptr_t>(launch->workspace), TILE_ALIGNMENT));
    parameters.scanned[0] = reinterpret_cast<Scanned *>(parameters.prepared + records);
    parameters.scanned[1] = parameters.scanned[0] + records;
    BT_PASS_FAULT(describe(parameters, backward));
    for (; parameters.first_line < all; parameters.first_line += lines)
        BT_PASS_FAULT(
            run_wave(parameters, std::min(lines, all - parameters.first_line), backward, launch));
    return nullptr;
}

} // namespace bt::sm90::delta_rule
