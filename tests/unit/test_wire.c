#include <stdlib.h>
#include <unistd.h>

#include "base/files.h"
#include "proto/reporter.h"
#include "proto/wire.h"
#include "tests/unit/scratch.h"

enum { PATIENCE_MS = 10000 };

static Bt__Request *receive(bt_wire *wire, bt_peer *peer)
{
    Bt__Request *request;
    assert_true(bt_wire_wait(wire, PATIENCE_MS));
    assert_ok(bt_wire_receive(wire, peer, &bt__request__descriptor, &request, &test_error));
    return request;
}

static bt_reporter *open_reporter(bt_job_info *job_info, const char *address)
{
    bt__charter__init(job_info);
    job_info->job = 7;
    job_info->token = "secret";
    job_info->address = (char *)address;
    return bt_reporter_open(job_info, 2);
}

static void reports_arrive_even_if_the_listener_comes_late(void **state)
{
    (void)state;
    assert_null(bt_reporter_open(NULL, 0));
    bt_job_info job_info;
    bt_reporter *reporter = open_reporter(&job_info, "ipc://socket");
    /* Far more than the queue holds: none of these may wait. */
    for (int64_t step = 1; step <= 10000; step++)
        bt_reporter_step(reporter, &(bt_step_report){.step = step, .loss = 2.5});

    bt_wire wire = {0};
    bt_peer peer;
    assert_ok(bt_wire_listen(&wire, job_info.address, NULL, NULL, &test_error));
    Bt__Request *request = receive(&wire, &peer);
    const Bt__Report *report = request->report;
    assert_true(report->job == 7 && report->attempt == 2 && peer.uid == geteuid());
    assert_string_equal(report->token, "secret");
    assert_true(report->step->step == 1 && report->step->loss == 2.5);
    bt_message_free(request);
    bt_wire_close(&wire);
    bt_reporter_close(reporter);
}

static void tcp_takes_only_those_who_know_the_key(void **state)
{
    (void)state;
    bt_key key, other;
    assert_ok(bt_key_generate(&key, &test_error));
    assert_ok(bt_key_generate(&other, &test_error));
    bt_wire wire = {0};
    int64_t port;
    assert_ok(bt_wire_listen(&wire, "tcp://127.0.0.1:*", key.text, &port, &test_error));
    const char *known[] = {other.text, key.text};
    for (int64_t step = 0; step < 2; step++) {
        bt_path address =
            bt_path_format("tcp://127.0.0.1:%d/%s", (int)port, bt_key_public(known[step]).text);
        bt_job_info job_info;
        bt_reporter *reporter = open_reporter(&job_info, address.text);
        bt_reporter_checkpoint(reporter, step);
        assert_int_equal(bt_wire_wait(&wire, step ? PATIENCE_MS : 300), step);
        bt_reporter_close(reporter);
    }
    bt_peer peer;
    Bt__Request *request = receive(&wire, &peer);
    assert_true(request->report->checkpoint == 1 && peer.uid == -1);
    bt_message_free(request);
    bt_wire_close(&wire);
}

static void other_versions_and_strangers_are_refused(void **state)
{
    (void)state;
    const ProtobufCMessageDescriptor *type = &bt__request__descriptor;
    Bt__Request *request;
    assert_refused(bt_wire_decode("BT\2\0", 4, type, &request, &test_error), "version 2");
    assert_refused(bt_wire_decode("GET /", 5, type, &request, &test_error), "not BluTrain's");
    assert_refused(bt_wire_decode("", 0, type, &request, &test_error), "damaged");
    assert_null(request);
}

/* The coordinator follows the pointer that a request's kind selects. */
static void damaged_requests_are_refused_or_whole(void **state)
{
    (void)state;
    Bt__Submission submission = BT__SUBMISSION__INIT;
    submission.token = submission.spec = "some text";
    submission.environment = (char *[]){"A=1", "B=2"};
    submission.n_environment = 2;
    Bt__Step step = BT__STEP__INIT;
    step.loss = step.step = 3;
    Bt__Report report = BT__REPORT__INIT;
    report.kind_case = BT__REPORT__KIND_STEP;
    report.step = &step;
    /* Two requests in a row merge into one, which tries the decoder's switching of kinds. */
    uint8_t frame[256] = {'B', 'T', BT_WIRE_VERSION, 0};
    size_t whole = BT_WIRE_HEADER_BYTES;
    whole += bt__request__pack(&BT_REQUEST(SUBMIT, .submit = &submission), frame + whole);
    whole += bt__request__pack(&BT_REQUEST(REPORT, .report = &report), frame + whole);

    int accepted = 0;
    for (unsigned round = 0, seed = 1; round < 100000; round++) {
        size_t size = whole;
        char *damaged = damaged_copy(frame, &size, &seed);
        Bt__Request *request;
        if (bt_wire_decode(damaged, size, &bt__request__descriptor, &request, &test_error) ==
            BT_OK) {
            assert_true(request->kind_case == BT__REQUEST__KIND__NOT_SET || request->submit);
            assert_true(protobuf_c_message_check(&request->base));
            accepted++;
        }
        bt_message_free(request);
        free(damaged);
    }
    assert_in_range(accepted, 1, 90000);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        SCRATCH_TEST(reports_arrive_even_if_the_listener_comes_late),
        cmocka_unit_test(tcp_takes_only_those_who_know_the_key),
        cmocka_unit_test(other_versions_and_strangers_are_refused),
        cmocka_unit_test(damaged_requests_are_refused_or_whole),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
