#include "config/text/yaml.h"

#include <yaml-cpp/emitter.h>
#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <map>
#include <sstream>

#include "common/strings.h"

namespace hvd {
namespace {

using Kind = Yaml::Kind;

std::string location_of(const std::string& source, const YAML::Mark& mark) {
  return cat(source, ':', mark.line + 1, ':', mark.column + 1);
}

// yaml-cpp's own tree takes duplicate keys without a word, and has no limits.
class Builder : public YAML::EventHandler {
 public:
  explicit Builder(const std::string& source) : source_(source) {}

  Yaml::Ptr root;

 private:
  struct Sized {
    std::shared_ptr<Yaml> node;
    YAML::anchor_t anchor = 0;
    size_t nodes = 1;
    size_t bytes = 0;
  };

  void OnDocumentStart(const YAML::Mark&) override {}
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    add(make(Kind::null, mark, anchor));
  }
  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& value) override {
    Sized scalar = make(Kind::scalar, mark, anchor);
    const std::string& location = scalar.node->location;
    if (tag.size() > 1 && !tag.starts_with("tag:yaml.org")) {
      reject(location, ": YAML takes ", in_quotes(tag), " for a tag; put the value in quotes");
    }
    if (value.find('\0') != std::string::npos) reject(location, ": a value cannot hold a NUL");
    if (contains(value, "\uFFFD")) {
      reject(location, ": this value has a damaged character; save the file as UTF-8");
    }
    scalar.node->text = value;
    scalar.bytes = value.size();
    add(scalar);
  }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    if (!anchors_.contains(anchor))
      reject(location_of(source_, mark), ": an alias cannot hold itself");
    add(anchors_.at(anchor));
  }
  void OnSequenceStart(const YAML::Mark& mark, const std::string&, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value) override {
    open(make(Kind::list, mark, anchor));
  }
  void OnMapStart(const YAML::Mark& mark, const std::string&, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value) override {
    open(make(Kind::map, mark, anchor));
  }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override {
    pair_up(*open_.back().node);
    close();
  }

  Sized make(Kind kind, const YAML::Mark& mark, YAML::anchor_t anchor) {
    return {std::make_shared<Yaml>(Yaml{kind, location_of(source_, mark)}), anchor};
  }

  void open(const Sized& collection) {
    open_.push_back(collection);
    if (open_.size() <= kMaxYamlDepth) return;
    reject(collection.node->location, ": nested deeper than the limit of ", kMaxYamlDepth);
  }

  void close() {
    const Sized collection = open_.back();
    open_.pop_back();
    nodes_ -= collection.nodes - 1;  // add() counts them again.
    bytes_ -= collection.bytes;
    add(collection);
  }

  void add(const Sized& child) {
    if (child.anchor != 0) anchors_[child.anchor] = child;
    nodes_ += child.nodes;
    bytes_ += child.bytes;
    if (nodes_ > kMaxYamlNodes || bytes_ > kMaxYamlBytes) {
      reject(child.node->location, ": with its aliases expanded, the file is over the limit of ",
             kMaxYamlNodes, " values or ", kMaxYamlBytes >> 20, " MiB");
    }
    if (!open_.empty()) {
      open_.back().node->items.push_back(child.node);
      open_.back().nodes += child.nodes;
      open_.back().bytes += child.bytes;
    } else if (!root || root->kind == Kind::null) {
      root = child.node;
    } else if (child.node->kind != Kind::null) {
      reject(child.node->location, ": a second document starts here; a file holds only one");
    }
  }

  // Turns the items of a map, keys and values in turn, into its entries.
  static void pair_up(Yaml& map) {
    std::map<std::string, std::string> locations;
    std::vector<Yaml::Ptr> merged;
    for (size_t i = 0; i + 1 < map.items.size(); i += 2) {
      const Yaml& key = map.items[i]->expect(Kind::scalar, "a key");
      const Yaml::Ptr& value = map.items[i + 1];
      if (const auto [first, fresh] = locations.emplace(key.text, key.location); !fresh) {
        reject(key.location, ": duplicate key ", in_quotes(key.text), ", first at ", first->second,
               "; remove one, or join the two");
      }
      if (key.text == "<<") {
        merged = value->kind == Kind::list ? value->items : std::vector{value};
      } else {
        map.entries.emplace_back(map.items[i], value);
      }
    }
    for (const Yaml::Ptr& other : merged) {
      for (const auto& entry : other->expect(Kind::map, "a mapping to merge").entries) {
        if (locations.emplace(entry.first->text, "").second) map.entries.push_back(entry);
      }
    }
    map.items.clear();
  }

  const std::string& source_;
  std::vector<Sized> open_;
  std::map<YAML::anchor_t, Sized> anchors_;
  size_t nodes_ = 0;
  size_t bytes_ = 0;
};

// yaml-cpp reads a whole flow collection ahead before the Builder hears of it, so a file of
// nothing but brackets would take gigabytes.
void check_brackets(const std::string& text, const std::string& source) {
  constexpr int kMaxOpenBrackets = 20000;
  int depth = 0;
  for (const char c : text) {
    if (c == '[' || c == '{') ++depth;
    if ((c == ']' || c == '}') && depth > 0) --depth;
    if (depth < kMaxOpenBrackets) continue;
    reject(source, ": nested deeper than the limit of ", kMaxYamlDepth);
  }
}

std::string hint_for(const std::string& text, const YAML::ParserException& error) {
  if (error.msg.starts_with("invalid unicode")) {
    return "YAML lacks JSON's pairs of \\u escapes, so write the character itself";
  }
  const auto lines = split(text, '\n');
  const std::string& line = lines[std::clamp<size_t>(error.mark.line, 0, lines.size() - 1)];
  if (contains(line.substr(0, line.find_first_not_of(" \t")), "\t")) {
    return "YAML is indented with spaces, and this line has a tab";
  }
  for (size_t i = 0; i < lines.size(); ++i) {
    if (!contains(lines[i], "\xc2\xa0")) continue;
    return cat("line ", i + 1, " has a no-break space, where YAML needs a plain one");
  }
  if (line.starts_with("```")) return "remove the Markdown fence";
  return "check the indentation, quotes and brackets, and put a value that holds ': ' in quotes";
}

// A tab cannot indent. yaml-cpp refuses one even on a blank line, and misreads some others.
std::string without_leading_tabs(const std::string& text, const std::string& source) {
  std::vector<std::string> lines = split(text, '\n');
  for (size_t i = 0; i < lines.size(); ++i) {
    if (!lines[i].starts_with('\t')) continue;
    if (!trim(lines[i]).empty() && !trim(lines[i]).starts_with('#')) {
      reject(source, ':', i + 1, ":1: YAML is indented with spaces, and this line has a tab");
    }
    lines[i].clear();
  }
  return join(lines, "\n");
}

}  // namespace

const Yaml* Yaml::find(const std::string& key) const {
  for (const auto& [name, value] : entries) {
    if (name->text == key && value->kind != Kind::null) return value.get();
  }
  return nullptr;
}

const Yaml& Yaml::expect(Kind wanted_kind, const std::string& wanted) const {
  if (kind == wanted_kind) return *this;
  const std::string found = kind == Kind::scalar ? in_quotes(text)
                            : kind == Kind::list ? "a list"
                            : kind == Kind::map  ? "a mapping ('key: value')"
                                                 : "an empty value";
  reject(location, ": expected ", wanted, ", not ", found);
}

Yaml::Ptr parse_yaml(const std::string& text, const std::string& source) {
  check_brackets(text, source);

  // Without a last line end, yaml-cpp takes a quote that is never closed for closed.
  std::istringstream stream(without_leading_tabs(text, source) + "\n#");
  Builder builder(source);
  try {
    YAML::Parser parser(stream);
    // On some input that it cannot read, the parser finds empty documents for ever.
    for (int documents = 0; parser.HandleNextDocument(builder); ++documents) {
      if (documents == 100) reject(source, ": this is not one YAML document");
    }
  } catch (const YAML::ParserException& error) {
    reject(location_of(source, error.mark), ": ", error.msg, "; ", hint_for(text, error));
  }
  return builder.root ? builder.root : std::make_shared<Yaml>(Yaml{Kind::null, source + ":1:1"});
}

std::string yaml_quote(const std::string& text) {
  YAML::Emitter emitter;
  emitter << YAML::DoubleQuoted << text;
  // yaml-cpp leaves DEL as it is, which other readers refuse.
  return join(split(emitter.c_str(), '\x7f'), "\\x7f");
}

}  // namespace hvd
