/* bt dashboard: prints the address of the coordinator's web page. */
#include <inttypes.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "coordinator/cli/client.h"
#include "coordinator/cli/command.h"
#include "coordinator/web/shown_runs.h"

static bool is_job_id(const char *word)
{
    return bt_parse_job_id(word, &(int64_t){0}, &(bt_error){0}) == BT_OK;
}

/* Another account's coordinator opens none of our files, so folders are shown by our own. */
static bt_status choose_coordinator(const bt_words *runs, bt_error *err)
{
    size_t folders = 0;
    BT_EACH(run, *runs)
        folders += !is_job_id(*run);
    if (!folders || !getenv("BT_COORDINATOR") || !*getenv("BT_COORDINATOR"))
        return BT_OK;
    if (folders < runs->count)
        return BT_FAIL(err, BT_BAD_INPUT,
                       "with BT_COORDINATOR set, give either jobs' ids or run folders, not both");
    unsetenv("BT_COORDINATOR");
    return BT_OK;
}

static bt_status find_id(const char *run, bt_path *id, bt_error *err)
{
    int64_t number;
    if (bt_parse_job_id(run, &number, err) != BT_OK) {
        bt_home home;
        BT_TRY(err, bt_home_prepare(&home, err));
        return bt_shown_run_add(&home, run, id, err);
    }
    Bt__Job *job = NULL;
    bt_status status = bt_client_fetch_job(number, &job, err);
    bt_message_free(job);
    *id = bt_path_format("%" PRId64, number);
    return status;
}

/* Up to COMPARED_MAX runs open in the comparison view, and more in the list. */
static bt_status choose_view(const bt_words *runs, bt_path *view, bt_error *err)
{
    enum { COMPARED_MAX = 10 };
    BT_EACH(run, *runs) {
        bt_path id;
        BT_TRY(err, find_id(*run, &id, err));
        if (runs->count <= COMPARED_MAX)
            *view = bt_path_format("%s%s%s", view->text, *view->text ? "," : "&runs=", id.text);
    }
    return BT_OK;
}

static bt_status print_addresses(const Bt__Page *page, const char *view, bool as_json,
                                 bt_error *err)
{
    const char *host = strcmp(page->host, "0.0.0.0") == 0 ? "127.0.0.1" : page->host;
    bt_path place = bt_printable(bt_path_format("%s:%" PRId64, host, page->port).text);
    bt_path url =
        bt_printable(bt_path_format("http://%s/#token=%s%s", place.text, page->token, view).text);
    bt_path metrics = bt_path_format("http://%s/metrics", place.text);
    bt_path ssh =
        bt_printable(bt_path_format("ssh -N -L %" PRId64 ":%s %s@%s", page->port, place.text,
                                    bt_account_name(geteuid()).text, page->machine)
                         .text);
    if (as_json)
        return bt_print_json(json_pack("{ss ss ss ss ss}", "url", url.text, "token", page->token,
                                       "ssh", ssh.text, "metrics_url", metrics.text,
                                       "metrics_token", page->metrics_token),
                             err);
    printf("%s\n\nFrom another machine, first run this there:\n  %s\n\n"
           "Prometheus can scrape %s with the bearer token\n  %s\n",
           url.text, ssh.text, metrics.text, bt_printable(page->metrics_token).text);
    return BT_OK;
}

bt_status bt_command_dashboard(bt_invocation *call, bt_error *err)
{
    bt_path view = {""};
    BT_TRY(err, choose_coordinator(&call->operands, err));
    BT_TRY(err, choose_view(&call->operands, &view, err));
    Bt__Empty empty = BT__EMPTY__INIT;
    Bt__Reply *reply;
    BT_TRY(err, bt_client_call(&BT_REQUEST(DESCRIBE, .describe = &empty), &reply, err));
    bt_status status = reply->page
                           ? print_addresses(reply->page, view.text, call->json, err)
                           : BT_FAIL(err, BT_FAILED,
                                     "this coordinator has no page; after an upgrade, restart it "
                                     "with `bt coordinator stop`");
    bt_message_free(reply);
    return status;
}
