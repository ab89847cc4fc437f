#include "coordinator/daemon/store.h"

#include <fcntl.h>
#include <math.h>
#include <sqlite3.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

enum { BUSY_TIMEOUT_MS = 2000 };

/* Entry N takes the schema from version N to N + 1. A released entry never changes. */
static const char *const migrations[] = {
    "CREATE TABLE jobs ("
    "  id INTEGER PRIMARY KEY AUTOINCREMENT, name TEXT, state TEXT, wanted_state TEXT, reason TEXT,"
    "  exit_status INTEGER, attempts INTEGER, output TEXT, folder TEXT,"
    "  step INTEGER, steps INTEGER, checkpoint_step INTEGER,"
    "  loss REAL, validation_loss REAL, tokens_per_s REAL, step_ms REAL,"
    "  launcher TEXT, ranks INTEGER, cores INTEGER, gpu_count INTEGER, gpus TEXT,"
    "  submitted_at REAL, started_at REAL, ended_at REAL,"
    "  owner_uid INTEGER, owner TEXT, slurm_id TEXT, nodes TEXT, incident TEXT, reported_at REAL,"
    "  grad_norm REAL, lr REAL, memory_bytes INTEGER, utilisation REAL, straggling REAL,"
    "  advanced_at REAL, checkpointed_at REAL);"
    "CREATE INDEX jobs_by_end ON jobs (ended_at);"
    "CREATE INDEX jobs_by_state ON jobs (state);"
    "CREATE TABLE tokens (token TEXT PRIMARY KEY, job INTEGER NOT NULL);"
    "CREATE TABLE submissions (job INTEGER PRIMARY KEY, message BLOB NOT NULL);"
    /* An environment may hold secrets, so it is kept only while the job may go on. */
    "CREATE TRIGGER forget_submission AFTER INSERT ON jobs"
    "  WHEN NEW.state IN ('succeeded', 'cancelled')"
    "  BEGIN DELETE FROM submissions WHERE job = NEW.id; END;",
};

struct bt_job_store {
    sqlite3 *database;
    char *columns, *placeholders; /* a job's fields, in order */
    int failure;                  /* SQLite's last error code */
    bool is_damaged;
};

static bt_status fail(bt_job_store *store, bt_error *err)
{
    const char *message = sqlite3_errmsg(store->database);
    store->failure = sqlite3_errcode(store->database);
    store->is_damaged |= store->failure == SQLITE_CORRUPT || store->failure == SQLITE_NOTADB ||
                         strstr(message, "no such table");
    return BT_FAIL(err, BT_FAILED, "the job database %s: %s%s",
                   sqlite3_db_filename(store->database, "main"), message,
                   store->failure == SQLITE_FULL ? "; free some space there" : "");
}

bool bt_job_store_is_lost(const bt_job_store *store)
{
    int has_moved = 0;
    if (store->database)
        sqlite3_file_control(store->database, "main", SQLITE_FCNTL_HAS_MOVED, &has_moved);
    return store->is_damaged || has_moved;
}

/* A quota that is used up comes as an I/O error, or as a journal that cannot be created. */
bool bt_job_store_may_be_full(const bt_job_store *store)
{
    return store->failure == SQLITE_FULL || store->failure == SQLITE_IOERR ||
           store->failure == SQLITE_CANTOPEN;
}

static bt_status execute(bt_job_store *store, const char *sql, bt_error *err)
{
    return sqlite3_exec(store->database, sql, NULL, NULL, NULL) == SQLITE_OK ? BT_OK
                                                                             : fail(store, err);
}

/* NULL on failure, which SQLite's other calls accept and conclude() reports. */
static sqlite3_stmt *prepare(bt_job_store *store, const char *sql)
{
    sqlite3_stmt *statement = NULL;
    sqlite3_prepare_v2(store->database, sql, -1, &statement, NULL);
    return statement;
}

/* Disposes of a statement whose last step gave `result`. */
static bt_status conclude(bt_job_store *store, sqlite3_stmt *statement, int result, bt_error *err)
{
    bt_status status = result == SQLITE_DONE || result == SQLITE_ROW ? BT_OK : fail(store, err);
    sqlite3_finalize(statement);
    return status;
}

bt_status bt_job_store_begin(bt_job_store *store, bt_error *err)
{
    return execute(store, "BEGIN IMMEDIATE", err);
}

bt_status bt_job_store_finish(bt_job_store *store, bt_status work, bt_error *err)
{
    if (work == BT_OK && execute(store, "COMMIT", err) == BT_OK)
        return BT_OK;
    sqlite3_exec(store->database, "ROLLBACK", NULL, NULL, NULL);
    return err->status;
}

static bt_status migrate(bt_job_store *store, bt_error *err)
{
    sqlite3_stmt *query = prepare(store, "PRAGMA user_version");
    int result = sqlite3_step(query);
    size_t version = (size_t)sqlite3_column_int(query, 0);
    BT_TRY(err, conclude(store, query, result, err));
    if (version > BT_COUNT(migrations))
        return BT_FAIL(err, BT_FAILED,
                       "the job database %s has version %zu, from a newer BluTrain; use that "
                       "release, or another BT_HOME",
                       sqlite3_db_filename(store->database, "main"), version);
    for (; version < BT_COUNT(migrations); version++) {
        BT_TRY(err, execute(store, migrations[version], err));
        BT_TRY(err,
               execute(store, bt_path_format("PRAGMA user_version = %zu", version + 1).text, err));
    }
    return BT_OK;
}

static bt_status name_columns(bt_job_store *store, bt_error *err)
{
    sqlite3_str *columns = sqlite3_str_new(NULL), *placeholders = sqlite3_str_new(NULL);
    for (unsigned i = 0; i < bt__job__descriptor.n_fields; i++) {
        sqlite3_str_appendf(columns, "%s%s", i ? ", " : "", bt__job__descriptor.fields[i].name);
        sqlite3_str_appendall(placeholders, i ? ", ?" : "NULLIF(?, 0)");
    }
    store->columns = sqlite3_str_finish(columns);
    store->placeholders = sqlite3_str_finish(placeholders);
    return store->columns && store->placeholders ? BT_OK : BT_OUT_OF_MEMORY(err);
}

static bt_status check_integrity(bt_job_store *store, bt_error *err)
{
    sqlite3_stmt *query = prepare(store, "PRAGMA quick_check(1)");
    int result = sqlite3_step(query);
    const char *verdict = result == SQLITE_ROW ? (const char *)sqlite3_column_text(query, 0) : NULL;
    /* quick_check reports a page that it failed to read as damage, but that error may be transient.
     */
    bool is_unread = verdict && strstr(verdict, "unable to get the page");
    bool is_damaged = verdict && strcmp(verdict, "ok") != 0;
    BT_TRY(err, conclude(store, query, result, err));
    store->is_damaged |= is_damaged && !is_unread;
    if (is_damaged)
        return BT_FAIL(err, BT_FAILED, "the job database %s %s",
                       sqlite3_db_filename(store->database, "main"),
                       is_unread ? "cannot be read; try again, or remove it to have it rebuilt"
                                 : "is damaged");
    return BT_OK;
}

bt_status bt_job_store_last_id(bt_job_store *store, int64_t *id, bt_error *err)
{
    sqlite3_stmt *query = prepare(store, "SELECT max(id) FROM jobs");
    int result = sqlite3_step(query);
    *id = sqlite3_column_int64(query, 0);
    return conclude(store, query, result, err);
}

bt_status bt_job_store_inspect(const char *path, bt_job_store **out, int64_t *last_id,
                               bt_error *err)
{
    bt_job_store *store = *out = calloc(1, sizeof *store);
    if (!store)
        return BT_OUT_OF_MEMORY(err);
    /* Not read-only, as SQLite must first undo what a killed coordinator left half done. */
    if (sqlite3_open_v2(path, &store->database, SQLITE_OPEN_READWRITE, NULL) != SQLITE_OK)
        return BT_FAIL(err, BT_FAILED, "cannot open the job database %s: %m", path);
    sqlite3_busy_timeout(store->database, BUSY_TIMEOUT_MS);
    BT_TRY(err, check_integrity(store, err));
    return bt_job_store_last_id(store, last_id, err);
}

bt_status bt_job_store_open(const char *path, bt_job_store **out, bt_error *err)
{
    bt_job_store *store = *out = calloc(1, sizeof *store);
    if (!store)
        return BT_OUT_OF_MEMORY(err);
    /* Created here so that it is private: SQLite would let every account read it. */
    int descriptor = open(path, O_RDWR | O_CREAT | O_CLOEXEC, 0600);
    if (descriptor < 0 || close(descriptor) != 0 ||
        sqlite3_open(path, &store->database) != SQLITE_OK)
        return BT_FAIL(err, BT_FAILED, "cannot open the job database %s: %m", path);
    sqlite3_busy_timeout(store->database, BUSY_TIMEOUT_MS);
    /* A write-ahead log needs shared memory, which a network file system cannot give. */
    BT_TRY(err, execute(store,
                        "PRAGMA journal_mode = TRUNCATE; PRAGMA synchronous = FULL;"
                        "PRAGMA secure_delete = ON",
                        err));
    BT_TRY(err, check_integrity(store, err));
    BT_TRY(err, name_columns(store, err));
    BT_TRY(err, bt_job_store_begin(store, err));
    BT_TRY(err, bt_job_store_finish(store, migrate(store, err), err));
    return execute(store, "SELECT 1 FROM jobs, tokens, submissions LIMIT 0", err);
}

void bt_job_store_close(bt_job_store *store)
{
    if (!store)
        return;
    sqlite3_close(store->database);
    sqlite3_free(store->columns);
    sqlite3_free(store->placeholders);
    free(store);
}

/* SQLite stores NaN as NULL. */
static void bind_field(sqlite3_stmt *statement, const Bt__Job *job, int index)
{
    const ProtobufCFieldDescriptor *field = &bt__job__descriptor.fields[index];
    const void *value = bt_job_field(job, field);
    if (field->type == PROTOBUF_C_TYPE_INT64)
        sqlite3_bind_int64(statement, index + 1, *(const int64_t *)value);
    else if (field->type == PROTOBUF_C_TYPE_DOUBLE)
        sqlite3_bind_double(statement, index + 1, *(const double *)value);
    else if (field->type == PROTOBUF_C_TYPE_ENUM)
        sqlite3_bind_text(statement, index + 1, bt_state_name(*(const Bt__State *)value), -1, NULL);
    else
        sqlite3_bind_text(statement, index + 1, *(char *const *)value, -1, NULL);
}

static void read_field(sqlite3_stmt *row, Bt__Job *job, int index)
{
    const ProtobufCFieldDescriptor *field = &bt__job__descriptor.fields[index];
    void *value = bt_job_field(job, field);
    if (field->type == PROTOBUF_C_TYPE_INT64)
        *(int64_t *)value = sqlite3_column_int64(row, index);
    else if (field->type == PROTOBUF_C_TYPE_DOUBLE)
        *(double *)value = sqlite3_column_type(row, index) == SQLITE_NULL
                               ? NAN
                               : sqlite3_column_double(row, index);
    else if (field->type == PROTOBUF_C_TYPE_ENUM)
        *(Bt__State *)value = bt_state_named((const char *)sqlite3_column_text(row, index));
    else
        bt_job_set_text(value, (const char *)sqlite3_column_text(row, index));
}

bt_status bt_job_store_save(bt_job_store *store, Bt__Job *job, bt_error *err)
{
    sqlite3_stmt *insert = prepare(store, bt_path_format("REPLACE INTO jobs (%s) VALUES (%s)",
                                                         store->columns, store->placeholders)
                                              .text);
    for (int i = 0; i < (int)bt__job__descriptor.n_fields; i++)
        bind_field(insert, job, i);
    BT_TRY(err, conclude(store, insert, sqlite3_step(insert), err));
    job->id = sqlite3_last_insert_rowid(store->database);
    return BT_OK;
}

static sqlite3_stmt *select_jobs(bt_job_store *store, const char *condition)
{
    return prepare(
        store,
        bt_path_format("SELECT %s FROM jobs WHERE %s ORDER BY id", store->columns, condition).text);
}

static bt_status read_jobs(bt_job_store *store, sqlite3_stmt *query, bt_job_list *jobs,
                           bt_error *err)
{
    int result;
    while ((result = sqlite3_step(query)) == SQLITE_ROW) {
        Bt__Job *job = bt_job_create();
        if (!job || !BT_PUSH(*jobs, job)) {
            bt_message_free(job);
            sqlite3_finalize(query);
            return BT_OUT_OF_MEMORY(err);
        }
        for (int i = 0; i < (int)bt__job__descriptor.n_fields; i++)
            read_field(query, job, i);
    }
    return conclude(store, query, result, err);
}

bt_status bt_job_store_find(bt_job_store *store, int64_t id, bt_job_list *jobs, bt_error *err)
{
    sqlite3_stmt *query = select_jobs(store, "id = ?");
    sqlite3_bind_int64(query, 1, id);
    return read_jobs(store, query, jobs, err);
}

bt_status bt_job_store_list(bt_job_store *store, int64_t limit, bt_job_list *jobs, bt_error *err)
{
    sqlite3_stmt *query =
        select_jobs(store, "state IN ('queued', 'running') OR id IN (SELECT id FROM jobs"
                           "  WHERE ended_at IS NOT NULL ORDER BY ended_at DESC LIMIT ?)");
    sqlite3_bind_int64(query, 1, limit);
    return read_jobs(store, query, jobs, err);
}

bt_status bt_job_store_find_by_token(bt_job_store *store, const char *token, bt_job_list *jobs,
                                     bt_error *err)
{
    sqlite3_stmt *query = select_jobs(store, "id = (SELECT job FROM tokens WHERE token = ?)");
    sqlite3_bind_text(query, 1, token, -1, NULL);
    return read_jobs(store, query, jobs, err);
}

bt_status bt_job_store_save_submission(bt_job_store *store, int64_t id,
                                       const Bt__Submission *submission, bt_error *err)
{
    sqlite3_stmt *insert = prepare(store, "REPLACE INTO tokens VALUES (?, ?)");
    sqlite3_bind_text(insert, 1, submission->token, -1, NULL);
    sqlite3_bind_int64(insert, 2, id);
    BT_TRY(err, conclude(store, insert, sqlite3_step(insert), err));

    uint8_t *message = malloc(bt__submission__get_packed_size(submission));
    if (!message)
        return BT_OUT_OF_MEMORY(err);
    insert = prepare(store, "REPLACE INTO submissions VALUES (?, ?)");
    sqlite3_bind_int64(insert, 1, id);
    sqlite3_bind_blob64(insert, 2, message, bt__submission__pack(submission, message), free);
    return conclude(store, insert, sqlite3_step(insert), err);
}

bt_status bt_job_store_load_submission(bt_job_store *store, int64_t id, Bt__Submission **out,
                                       bt_error *err)
{
    sqlite3_stmt *query = prepare(store, "SELECT message FROM submissions WHERE job = ?");
    sqlite3_bind_int64(query, 1, id);
    int result = sqlite3_step(query);
    const uint8_t *message = result == SQLITE_ROW ? sqlite3_column_blob(query, 0) : NULL;
    *out = message ? bt__submission__unpack(NULL, sqlite3_column_bytes(query, 0), message) : NULL;
    BT_TRY(err, conclude(store, query, result, err));
    if (!*out)
        return BT_FAIL(err, BT_FAILED, "the job database has lost the job's submission");
    return BT_OK;
}
