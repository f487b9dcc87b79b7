#include "llmc/cli/command.h"

#include <csignal>
#include <cstdio>

#include "llmc/base/error.h"
#include "llmc/base/parallel.h"
#include "llmc/checkpoint/inspect.h"

namespace llmc {
namespace {

// For commands whose whole result is what they print.
void require_output_written() {
    if (fflush(stdout) != 0 || ferror(stdout)) fail("cannot write to standard output; check the disk or the pipe");
}

}  // namespace

int run_command(int argc, char** argv, const std::function<void(const Options&)>& work) {
    setvbuf(stdout, nullptr, _IOLBF, 0);  // a log file or a pipe should show each step as it ends
    signal(SIGXFSZ, SIG_IGN);             // a file size limit is then a failed write, like a full disk
    signal(SIGUSR1, SIG_IGN);             // until training begins there is nothing to save
    try {
        share_threads();
        const std::vector<std::string> arguments(argv + 1, argv + argc);
        if (!arguments.empty() && arguments[0] == "inspect") {
            if (arguments.size() != 2 || arguments[1] == "--help") {
                fail_usage("inspect takes one path: a model, a state, a shard, a tokenizer or a run's folder");
            }
            inspect(arguments[1]);
            require_output_written();
            return 0;
        }
        const Options options = parse_options(arguments);
        if (options.help) {
            fputs(help_text(argv[0], options.command).c_str(), stdout);
        } else if (options.version) {
            printf("train_gpt2 %s\n", kVersion);
        } else {
            work(options);
        }
        if (options.command != Command::Train) require_output_written();
        return 0;
    } catch (const std::exception&) {
        return report_current_error();
    }
}

}  // namespace llmc
