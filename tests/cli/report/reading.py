"""Reading a page as Chromium has laid it out."""

_ROW = """(head => ({
    name: head.querySelector('b').textContent,
    kind: head.querySelector('.kind')?.textContent,
    chips: [...head.querySelectorAll('.name .chip')].map(chip => chip.textContent),
    shape: head.querySelector('.shape').textContent.replaceAll('\\u00d7', 'x'),
    count: head.querySelector('.count').textContent,
    precision: [...head.querySelector('.type').childNodes].map(n => n.textContent).join(' '),
    visible: head.checkVisibility(),
}))(e)"""

# Starts at each dot, and follows every drawn line upwards to the dot that it leaves.
_WIRES = """(rows => rows.map((row, at) => {
    const dot = r => +r.querySelector(':scope > svg > circle').getAttribute('cx');
    const passes = (r, x, top) => r.querySelector(`:scope > svg > line[x1="${x}"][y1="${top}"]`);
    const sources = [...row.querySelectorAll(':scope > svg > path')].map(path => {
        if (path.getPointAtLength(1e6).x != dot(row)) return 'astray';
        const x = path.getPointAtLength(0).x;
        let above = at - 1;
        while (above >= 0 && passes(rows[above], x, 0)) above--;
        const from = rows[above];
        return from && dot(from) == x && passes(from, x, 17) ? above : 'broken';
    });
    return sources.sort((a, b) => a - b);
}))([...e.children].filter(child => child.matches('.row')))"""


def rows(page, *keys):
    found = page.each(".row > .head, .row > details > .head", _ROW)
    return [tuple(row.get(key) for key in keys) for row in found] if keys else found


def wiring(page, block=".graph"):
    """For each row of a block, the rows that its wires come from."""
    return page.each(block, _WIRES)[0]


def tables(page, section):
    return page.each(f"{section} tbody tr", "[...e.cells].map(cell => cell.textContent)")


def tiles(page):
    return page.each(".tiles p", "e.firstChild.textContent + ' ' + e.lastChild.textContent")


def assert_tidy(page):
    """With everything unfolded: nothing scrolls sideways, columns line up and wires meet."""
    page.each("#graph .block > details", "e.open = true")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")
    assert not any(page.each(".scroll", "e.checkVisibility() && e.scrollWidth > e.clientWidth"))
    assert len(set(page.each(".head > .shape", "e.getBoundingClientRect().x"))) == 1
    gap = "e.parentNode.getBoundingClientRect().height - e.getBoundingClientRect().height"
    assert set(page.each(".wires", gap)) == {0}
    assert set(page.each(".row .head", "e.offsetHeight")) == {34}
