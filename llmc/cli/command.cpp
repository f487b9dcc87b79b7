#include "llmc/cli/command.h"

#include <cstdio>

#include "llmc/base/error.h"
#include "llmc/base/parallel.h"

namespace llmc {

int run_command(int argc, char** argv, const std::function<void(const Options&)>& work) {
    setvbuf(stdout, nullptr, _IOLBF, 0);  // a log file or a pipe should show each step as it ends
    try {
        const Options options = parse_options({argv + 1, argv + argc});
        if (options.help) {
            fputs(help_text(argv[0]).c_str(), stdout);
        } else if (options.version) {
            printf("train_gpt2 %s\n", kVersion);
        } else {
            limit_threads_to_quota();
            work(options);
        }
        return 0;
    } catch (const std::exception&) {
        return report_current_error();
    }
}

}  // namespace llmc
