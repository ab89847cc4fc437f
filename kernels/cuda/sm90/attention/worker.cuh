/* A consumer warpgroup scores a step (the matmul Q K^T), weighs the scores (the softmax), and mixes
 * the step's rows into its result (the matmul P V). With narrow heads, every cycle between its
 * GEMMs shows: hence the care over waits.
 *
 * A Pass object lives for one item. For each step it is told, in this order, to:
 *     start_scoring   start its SCORINGS batches of wgmmas; IN_TURNS starts the two one by one
 *     prepare         do what needs no scores
 *     weigh           use the first batch
 *     round_weights   use the second, and write the operands of the mix
 *     start_mixing    start adding to the result; pin_result follows once that has ended */
#ifndef BT_KERNELS_CUDA_SM90_ATTENTION_WORKER_CUH
#define BT_KERNELS_CUDA_SM90_ATTENTION_WORKER_CUH

#include "kernels/cuda/sm90/attention/storage.cuh"

namespace bt::sm90::attention
{

template <typename Pass>
class Worker
{
  public:
    BT_DEVICE Worker(const typename Pass::Parameters &given, Storage<Pass> &shared, int own_warp)
        : parameters(given), storage(shared), warp(own_warp)
    {
    }

    BT_DEVICE void run()
    {
        int part = group();
        if (part == Pass::GROUPS - 1)
            end_turn();
        for (Ring<Pass::SLOTS> slot;; slot.advance()) {
            storage.resident.await(slot);
            const Item item = storage.items[slot.stage].uniform();
            if (item.steps == 0)
                return wait_stores_read<0>();
            serve(item, part, slot);
            /* A causal mask makes the parts unequal. */
            if (Pass::ORDER != Order::IN_TURNS)
                part = (part + 1) % Pass::GROUPS;
        }
    }

  private:
    const typename Pass::Parameters &parameters;
    Storage<Pass> &storage;
    const int warp;
    Ring<Pass::STAGES> previous, place, next;

    BT_DEVICE int group() const
    {
        return warp / (WARPGROUP / WARP);
    }

    /* Every warpgroup takes one turn for each step of an item, and one more. */
    BT_DEVICE void take_turn()
    {
        if constexpr (Pass::ORDER == Order::IN_TURNS)
            named_sync(1 + group(), 2 * WARPGROUP);
    }

    BT_DEVICE void end_turn()
    {
        if constexpr (Pass::ORDER == Order::IN_TURNS)
            named_arrive(1 + (group() + 1) % Pass::GROUPS, 2 * WARPGROUP);
    }

    BT_DEVICE void serve(const Item &item, int part, Ring<Pass::SLOTS> slot)
    {
        const int first = item.first + part * TOKENS;
        if (first < 0 || first >= Pass::resident_tokens(parameters.args)) {
            storage.resident.release(slot);
            skip(item.steps);
            take_turn();
            return end_turn();
        }
        const Span span = Pass::span(parameters, item, first);
        Pass pass(parameters, item, part, storage.slots[slot.stage],
                  storage.slot_stats[slot.stage]);
        if constexpr (Pass::HELD) {
            fence_async_shared();
            storage.resident.release(slot);
        }
        skip(span.begin);
        int left = span.end - span.begin;
        first_step(pass, left);
#pragma unroll 1
        while (--left > 0)
            later_step(pass, left);
        if constexpr (!Pass::HELD)
            storage.resident.release(slot);
        last_mix(pass);
        skip(item.steps - span.end);
        pass.finish(storage.stagings[warp]);
    }

    BT_DEVICE void skip(int steps)
    {
#pragma unroll 1
        for (; steps > 0; steps--, place.advance()) {
            storage.streamed.await(place);
            take_turn();
            end_turn();
            storage.streamed.release(place);
        }
    }

    BT_DEVICE void first_step(Pass &pass, int left)
    {
        const auto &stats = storage.stage_stats[place.stage];
        storage.streamed.await(place);
        take_turn();
        wgmma_fence();
        pass.start_scoring(storage.stages[place.stage]);
        end_turn();
        pass.prepare(stats, true);
        const bool ready = look_ahead(left);
        wgmma_wait<Pass::SCORINGS - 1>();
        pass.weigh(stats, true);
        move_on(ready);
        if constexpr (Pass::SCORINGS > 1)
            wgmma_wait<0>();
        pass.round_weights(stats);
    }

    BT_DEVICE void later_step(Pass &pass, int left)
    {
        const auto &stats = storage.stage_stats[place.stage];
        const auto mixed = previous;
        take_turn();
        wgmma_fence();
        if constexpr (Pass::ORDER == Order::OVERLAPPED) {
            pass.start_scoring(storage.stages[place.stage]);
            pass.prepare(stats, false);
            const bool ready = look_ahead(left);
            mix(pass);
            wgmma_wait<Pass::SCORINGS>();
            pass.weigh(stats, false);
            move_on(ready); /* its branch also keeps ptxas from moving the wait up */
            end_mix(pass, mixed);
        } else if constexpr (Pass::ORDER == Order::IN_TURNS) {
            mix(pass);
            pass.start_first_scoring(storage.stages[place.stage]);
            const bool ready = look_ahead(left);
            wgmma_wait<1>();
            pass.pin_result();
            wgmma_fence();
            pass.start_second_scoring(storage.stages[place.stage]);
            end_turn();
            storage.streamed.release(mixed);
            pass.prepare(stats, false);
            wgmma_wait<1>();
            pass.weigh(stats, false);
            move_on(ready);
            wgmma_wait<0>();
        } else {
            mix(pass);
            const bool ready = look_ahead(left);
            pass.start_scoring(storage.stages[place.stage]);
            pass.prepare(stats, false);
            wgmma_wait<Pass::SCORINGS - 1>();
            release_mixed(pass, mixed);
            pass.weigh(stats, false);
            move_on(ready);
            if constexpr (Pass::SCORINGS > 1)
                wgmma_wait<0>();
        }
        pass.round_weights(stats);
    }

    BT_DEVICE void last_mix(Pass &pass)
    {
        take_turn();
        wgmma_fence();
        mix(pass);
        end_turn();
        end_mix(pass, previous);
    }

    BT_DEVICE void mix(Pass &pass)
    {
        pass.start_mixing(storage.stages[previous.stage]);
        if constexpr (is_bf16<typename Pass::T>)
            wgmma_commit();
    }

    BT_DEVICE void end_mix(Pass &pass, Ring<Pass::STAGES> mixed)
    {
        wgmma_wait<0>();
        release_mixed(pass, mixed);
    }

    /* In tf32 the mix reads its stage with ordinary loads. */
    BT_DEVICE void release_mixed(Pass &pass, Ring<Pass::STAGES> mixed)
    {
        pass.pin_result();
        if constexpr (!is_bf16<typename Pass::T>)
            fence_async_shared();
        storage.streamed.release(mixed);
    }

    /* Called while GEMMs run, so that the next step's wait is usually one untaken branch. */
    BT_DEVICE bool look_ahead(int steps_left)
    {
        next = place;
        next.advance();
        return storage.streamed.ready(next) | (steps_left == 1);
    }

    BT_DEVICE void move_on(bool ready)
    {
        if (__builtin_expect(!ready, 0))
            storage.streamed.await(next);
        previous = place;
        place = next;
    }
};

} // namespace bt::sm90::attention

#endif
