#include "spec/spec.h"

int64_t bt_model_size(const bt_spec_model *model, const char *field)
{
    return json_integer_value(bt_config_find(model->config.fields, field));
}

bt_status bt_model_settle_size(bt_spec_model *model, const char *field, int64_t size, bt_error *err)
{
    bt_config_put(model->config.fields, field, json_integer(size));
    return bt_config_status(model->config.fields, "model", err);
}

bool bt_spec_reads_table(const bt_spec_model *model)
{
    return model->family->reads == BT_READS_TABLE;
}
