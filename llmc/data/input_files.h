// The files that a flag names, and the split that each one's name puts it in.
#pragma once
#include <string>
#include <vector>

namespace llmc {

enum class Split { Unnamed, Train, Validation, Test };

struct InputFile {
    std::string path;
    Split split = Split::Unnamed;
};

struct Input {
    const char* flag = "";  // this and the pattern are for messages
    std::string pattern;
    std::vector<InputFile> files;
    std::vector<std::string> skipped{};  // a folder's files that are of no known kind

    std::vector<std::string> paths() const;
    bool has(Split split) const;

    // Removes the files of that split, and returns them.
    Input take(Split split);
};

// A file, a folder or a pattern, in which `**` stands for any depth of folders. Fails if that gives no file. A split
// that is named alone, as by 'test.txt' or 'd/*_val_*.bin', is what the user asked for, and so counts as Unnamed.
Input list_input(const char* flag, const std::string& pattern);

// What is left to score: beside a held-out split no training split, and beside a validation split no test split.
Input held_out_part(Input input);

bool same_files(const Input& a, const Input& b);

// Leaves the files that both have out of `train`, or out of `validation` if that is the wider one. Two inputs with the
// same files stay as they are.
void keep_apart(Input& train, Input& validation);

// JSON, CSV or TSV, by its suffix.
bool is_table(const std::string& path);

// "'a', 'b' and 7 more".
std::string describe_files(const std::vector<std::string>& paths);

}  // namespace llmc
