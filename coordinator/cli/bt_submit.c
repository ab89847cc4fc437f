#include "coordinator/cli/command.h"

int main(int argc, char **argv)
{
    (void)argc;
    return bt_command_main("submit", argv + 1);
}
