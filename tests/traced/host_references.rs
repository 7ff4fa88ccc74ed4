//! Who holds the host's memory, in Python with no CUDA. `tests/pytorch` has tensors, arrays and other libraries' objects.

use serde_json::Value;

use super::{
    items, mib,
    plain_python::Plain,
    support::{self, python, wait_for},
};

fn entries(process: &Value) -> &[Value] {
    items(&process["host"]["references"])
}

/// On a busy machine, one may run out of time.
fn whole_inspection(job: &Plain) -> Value {
    wait_for("a whole inspection", || Some(job.inspect()).filter(|it| it["host"]["inspection"]["cut_short"].is_null()))
}

/// As `kind: path and path`.
fn holder(entry: &Value) -> String {
    let mut paths: Vec<_> = items(&entry["paths"]).iter().map(|path| path.as_str().unwrap()).collect();
    paths.sort_unstable();
    format!("{}: {}", entry["kind"].as_str().unwrap(), paths.join(" and "))
}

#[track_caller]
fn entry<'a>(process: &'a Value, wanted: &str) -> &'a Value {
    let all = || entries(process).iter();
    all()
        .find(|it| holder(it) == wanted)
        .unwrap_or_else(|| panic!("{wanted}: {:?}", all().map(holder).collect::<Vec<_>>()))
}

#[test]
fn every_python_names_the_holders_of_bytes_and_buffers_from_before_an_attach() {
    let source = "
        import array, collections, concurrent.futures, ctypes, functools, gc, io, mmap, queue, threading
        gc.disable()
        def blob(size=8): return b'x' * (size * MiB)
        def blobs(): return [blob(1) for _ in range(8)]
        class Box: shared = [bytearray(item) for item in blobs()]
        class Slotted: __slots__ = ('first',)
        slotted = Slotted(); slotted.first = blob()
        recent, waiting = collections.deque(blobs()), queue.Queue()
        for item in blobs(): waiting.put(item)
        one = blobs(); other = one[:]; del item
        table = functools.lru_cache(lambda key: blob()); table(1)
        closure = (lambda held: lambda: held)(blob())
        def default(held=blob()): pass
        def steps():
            held = blob(); yield
        generator = steps(); next(generator)
        def fail():
            held = blob(); raise ValueError
        try: fail()
        except ValueError as error: saved = error
        future = concurrent.futures.Future(); future.set_result(blob())
        mine = threading.local(); mine.held = blob()
        loop = Box(); loop.me, loop.held = loop, blob(); del loop
        stream, text = io.BytesIO(blob()), io.StringIO()
        for _ in range(8): text.write('x' * (MiB + 9))
        numbers, window = array.array('d', blob()), memoryview(blob())[:1]
        mapped = mmap.mmap(-1, 64 * MiB); mapped.write(blob())
        foreign, untouched = (ctypes.c_char * (8 * MiB)).from_buffer_copy(blob()), bytes(300 * MiB)
        keyed = {'hf_AbCdEfGhIjKlMnOpQrStU': blob()}
        pinned = blob(); ctypes.pythonapi.Py_IncRef(ctypes.py_object(pinned))
        def work(): batches = blobs(); ready.set(); time.sleep(60)
        ready = threading.Event(); threading.Thread(target=work, daemon=True).start(); ready.wait()
        serve()
    ";
    let variables = "Box.shared[*],slotted.first,recent[*],waiting.queue[*],one[*] and other[*],closure,default,generator,\
        future._result,mine,stream,text,numbers,window,mapped,foreign,keyed[*]";
    let others = ["cache: table", "traceback: saved", "garbage: Box", "local: batches[*], in work()"];
    let mut wanted: Vec<_> =
        variables.split(',').map(|name| format!("variable: {name}")).chain(others.map(String::from)).collect();
    wanted.sort();
    for interpreter in support::pythons() {
        let process = whole_inspection(&Plain::start(false, interpreter, source));
        let named = || entries(&process).iter().filter(|entry| !items(&entry["paths"]).is_empty());
        let mut found: Vec<_> = named().map(holder).collect();
        found.sort();
        assert_eq!(found, wanted, "{interpreter}");
        assert!(named().all(|entry| mib(&entry["bytes"]) == 8), "{interpreter}: {:?}", entries(&process));
        assert!(!process.to_string().contains("hf_AbCd"));
    }
}

#[test]
fn small_objects_are_counted_once_with_their_line_and_take_what_dropping_them_frees() {
    let source = "
        import ctypes, gc
        class Node:
            def __init__(self, parent): self.parent, self.me, self.label = parent, self, str(id(self)) * 4
        class Point:
            __slots__ = ('x', 'y')
            def __init__(self, x): self.x, self.y = x / 3, x * 1000
        class Tree: pass
        class Link:
            def __init__(self, rest): self.rest, self.label = rest, str(id(self)) * 9
        rows = [{'step': n // 2000, 'id': f'sample-{n}'} for n in range(100_000)]
        points = [Point(n) for n in range(200_000)]
        seen = {f'key {n}' for n in range(200_000)}
        index = {f'key {n}': None for n in range(200_000)}
        tree = Tree(); tree.nodes = [Node(tree) for _ in range(100_000)]
        head = None
        for _ in range(80_000): head = Link(head)
        def freed_by(statement):
            def resident(): gc.collect(); ctypes.CDLL(None).malloc_trim(0); return rss()
            before = resident(); exec(statement, globals()); return before - resident()
        serve()
    ";
    let cases = [
        ("head", "while head: head = head.rest", "Link", 1),
        ("tree.nodes[*]", "tree.nodes.clear()", "Node", 100_000),
        ("index[*]", "index.clear()", "str", 200_000),
        ("seen[*]", "seen.clear()", "str", 200_000),
        ("points[*]", "points.clear()", "Point", 200_000),
        ("rows[*]", "rows.clear()", "dict", 100_000),
    ];
    for interpreter in support::pythons() {
        let mut job = Plain::start(true, interpreter, source);
        let process = whole_inspection(&job);
        for (name, statement, class, count) in cases {
            let (entry, freed) =
                (entry(&process, &format!("variable: {name}")), job.number(&format!("freed_by('{statement}')")));
            assert!(mib(&entry["bytes"]).abs_diff(freed) <= 2 + freed / 8, "{interpreter}: {freed} MiB, {entry}");
            assert_eq!(
                (entry["counts"][0]["class"].as_str(), entry["counts"][0]["count"].as_u64()),
                (Some(class), Some(count))
            );
        }
        let place = &entry(&process, "variable: rows[*]")["place"];
        assert!(place["source"].as_str().unwrap().starts_with("rows = "), "{place}");
    }
}

#[test]
fn heap_that_no_name_reaches_is_its_librarys() {
    let source = "
        import ctypes, subprocess
        code = '#include <string.h>\\n#include <stdlib.h>\\nvoid keep(void) { memset(malloc(1 << 20), 1, 1 << 20); }'
        subprocess.run('cc -x c - -shared -fPIC -o libkeeper.so'.split(), input=code.encode(), check=True)
        keeper = ctypes.CDLL('./libkeeper.so')
        for _ in range(48): keeper.keep()
        held = b'x' * (32 * MiB)
        serve()
    ";
    let process = whole_inspection(&Plain::start(true, python(), source));
    let (native, bands) = (entry(&process, "native: libkeeper.so"), &process["host"]["bands"]);
    assert!(
        mib(&native["bytes"]).abs_diff(48) <= 1 && native["place"]["source"].to_string().contains("keep()"),
        "{native}"
    );
    assert_eq!(mib(&entry(&process, "variable: held")["bytes"]), 32);
    let all: u64 = entries(&process).iter().map(|entry| entry["bytes"].as_u64().unwrap()).sum();
    assert!(all <= bands["model"].as_u64().unwrap() + bands["workspace"].as_u64().unwrap());
}
