# make check-docs     check every C and C++ block, and every link, in README.md and docs/
# make build/explain  a tool that prints one problem's plan and generated code
# make check-layers   check that each folder of src/ includes only those above it
# make check-size     check the size of the library's code, with gcc and with clang
# make test-tools     test the tools

DOCS ?= README.md $(wildcard docs/*.md docs/*/*.md)
# A fragment may leave its names unused, and a descriptor's fields out.
DOCS_FLAGS := -fsyntax-only -Wall -Wextra -Werror -Wno-unused -Wno-unused-parameter \
	-Wno-missing-field-initializers -I. $(CPPFLAGS)

.PHONY: check-docs check-layers check-size test-tools
check-docs: dnnl_lite.h dnnl_lite_gpu.h
	@awk -v c='$(CC) -std=c11 $(DOCS_FLAGS) -x c' -v cpp='$(CXX) -std=c++20 $(DOCS_FLAGS) -x c++' \
		-f tools/check_docs.awk $(DOCS)

check-layers:
	@awk -f tools/check_layers.awk docs/architecture.md $$(find src -name '*.h')

# 300 KB of machine code at -O2. Cold functions are in .text sections of their own, and count.
MOST_CODE := 300000

check-size: dnnl_lite.h
	@mkdir -p $(BUILD)
	@for cc in gcc clang; do \
		$$cc -O2 -DDNNL_LITE_IMPLEMENTATION -x c -c $< -o $(BUILD)/size.o && \
		size -A $(BUILD)/size.o | awk -v cc=$$cc -v most=$(MOST_CODE) '/^\.text/ { code += $$2 } \
			END { printf "%s: %d bytes of code, of at most %d\n", cc, code, most; \
			      exit !code || code > most }' || exit; \
	done

# It holds a copy of the library, which only ever creates one op, and so needs no optimizer.
EXPLAIN_OBJECTS := $(filter-out %/dnnl_lite.o,$(BENCH_OBJECTS)) $(BENCH_BUILD)/no_peers.o

$(BUILD)/explain: tools/explain.c dnnl_lite.h $(BENCH_HEADERS) $(EXPLAIN_OBJECTS)
	$(COMPILE) -O0 $< $(EXPLAIN_OBJECTS) -o $@ $(LDFLAGS) $(LDLIBS)

test-tools: $(BUILD)/explain $(BUILD)/bench dnnl_lite_gpu.h
	@sh tests/tools.sh $< $(BUILD)/bench
