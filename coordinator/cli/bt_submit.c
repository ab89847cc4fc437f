#include "coordinator/cli/command.h"

int main(int argc, char **argv)
{
    return bt_command_main("submit", argc, argv);
}
