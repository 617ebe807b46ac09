"""Dates as people write them. The order of day and month is shown by the column, or asked for."""

import datetime
import re

import numpy as np
import pandas as pd

from measureflow.tables.sheet import Column, DateOrder, Format, Spelling, distinct

_ORDERS: tuple[DateOrder, ...] = ("dmy", "mdy", "ymd")
_YEARS_AHEAD = 5
_NAMES = "january february march april may june july august september october november december"
_MONTHS = {name[:end]: i for i, name in enumerate(_NAMES.split(), 1) for end in (9, 4, 3)}
_MONTH = f"(?:{'|'.join(_MONTHS)})"
_DAY = re.compile(
    r"(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?(?P<day>"
    r"\d{4}[-/.]\d\d?[-/.]\d\d?|(?:19|20)\d{6}|\d{4}-(?:0[1-9]|1[0-2])(?=$)"
    r"|\d\d?[-/]\d\d?[-/]\d\d(?:\d\d)?|\d\d?\. ?\d\d?\. ?\d{4}|\d\d\.\d\d\.\d\d"
    rf"|(?:\d{{4}}|\d\d?)(?:st|nd|rd|th|\.)?[- /]?{_MONTH}[.,]?[- /]?\d\d(?:\d\d)?"
    rf"|{_MONTH}\.?[- ](?:\d\d?(?:st|nd|rd|th)?,?[- ])?\d{{4}})"
    r"(?:(?:t|,? )(?P<hour>\d\d?)(?P<rest>:\d\d(?::\d\d(?:[.,]\d+)?)?) ?(?P<half>[ap]m)?"
    r" ?(?P<utc>z|utc|gmt)?(?:(?P<hours>[-+]\d\d)(?::?(?P<minutes>\d\d))?)?)?",
    re.ASCII,
)


def is_date(folded: str) -> bool:
    return _DAY.fullmatch(folded) is not None and not folded.isdigit()


def read_dates(column: Column, before: Format, spelling: Spelling) -> tuple[np.ndarray, Format]:
    """The column as datetime64, in UTC if it has a time zone, with NaT where it has no date."""
    cells, zone, found = column.cells, "", Format(kind="date") | column.carried
    if isinstance(cells.dtype, pd.PeriodDtype):
        cells = cells.dt.to_timestamp()
    if cells.dtype.kind == "M":
        moments = pd.DatetimeIndex(cells)
        if column.carried.get("zone") and not moments.tz:
            moments = moments.tz_localize("UTC").tz_convert(column.carried["zone"])
        local = _clock(moments)
        offsets = np.full(len(local), "NaT", "m8[us]")
        if moments.tz:
            offsets = local - _clock(moments.tz_convert("UTC"))
            zone = getattr(moments.tz, "key", None) or getattr(moments.tz, "zone", None) or ""
    else:
        local, offsets, found = _read_text(column, spelling, before)
    bare, seen = np.isnat(offsets) & ~np.isnat(local), np.unique(offsets[~np.isnat(offsets)])
    if len(seen) and not zone:
        zone = str(datetime.timezone(seen[0].item())) if len(seen) == 1 else "UTC"

    values, home = np.where(bare, local, local - offsets), before.get("zone", zone)
    if zone and not home:
        column.note("had no time zone in training. Its times are read as written, without theirs.")
        values = local
    elif home and bare.any():
        home = before.get("zone", "UTC")
        column.note(f"has times with no time zone, which are taken to be in {home}.")
        guess = {"ambiguous": np.zeros(bare.sum(), bool), "nonexistent": "shift_forward"}
        placed = pd.DatetimeIndex(local[bare]).tz_localize(home, **guess)
        values[bare] = _clock(placed.tz_convert("UTC"))
    return values, found | Format(kind="date", zone=zone)


def _clock(moments: pd.DatetimeIndex) -> np.ndarray:
    return moments.tz_localize(None).to_numpy("datetime64[us]")


def _read_text(
    column: Column, spelling: Spelling, earlier: Format
) -> tuple[np.ndarray, np.ndarray, Format]:
    """The times on the clock, their offsets from UTC, and the order if it is known."""
    (codes, texts), told = distinct(column.text), spelling.date_order
    # Timestamps can all differ, but their days are few.
    split = [_split(text) for text in texts]
    days = {day for day, _, _ in split if day}
    readings, tried, before = {}, {}, earlier.get("date_order")
    for order in [told] if told else dict.fromkeys([before or "dmy", *_ORDERS]):
        binding = order == told or (order == before and earlier.get("dotted", False))
        iso = tried[order] = {day: _iso_day(day, order, told=binding) for day in days}
        if list(tried.values()).count(iso) == 1:
            stamps = [iso[day] + time if iso.get(day) else None for day, time, _ in split]
            moments = pd.to_datetime(stamps, format="ISO8601", errors="coerce")
            readings[order] = _clock(moments)[codes]

    dated = np.array([bool(day) for day, _, _ in split], bool)[codes]
    failures = {order: np.isnat(reading) & dated for order, reading in readings.items()}
    order, local = min(readings.items(), key=lambda reading: failures[reading[0]].sum())
    if failures[order].any():
        problem = f"is not a real date in the order {order}. Correct it, or give --date-order."
        raise column.error(failures[order].argmax(), problem)
    for other, reading in readings.items():
        differs = (local != reading) & dated
        if order != before and differs.any() and not failures[other].any():
            one, another = (day[differs.argmax()].astype("M8[D]") for day in (local, reading))
            problem = f"could be {one} or {another}. Say which with --date-order dmy, mdy or ymd."
            raise column.error(differs.argmax(), problem)
    if not spelling.guesses and (short := {day for day in days if not re.search(r"\d{4}", day)}):
        # A two-digit year is in doubt if it is far ahead, or fits the column a century earlier.
        years = pd.DatetimeIndex(local).year
        last = min(datetime.date.today().year + _YEARS_AHEAD, years.min() + 100 - _YEARS_AHEAD)
        for row in np.flatnonzero((years > last) & np.array([s[0] in short for s in split])[codes]):
            both = f"{years[row] - 100:.0f} or {years[row]:.0f}"
            raise column.error(row, f"could be in {both}. Write the years with four digits.")
    if before and order != before and not told:
        column.note(f"had the date order {before} in training, but can only be {order} here.")
    offsets = np.array([offset for _, _, offset in split], "m8[m]").astype("m8[us]")[codes]
    known = list(tried.values()).count(tried[order]) == 1
    dotted = any(re.match(r"\d\d?\. ?\d", day) for day in days)
    return local, offsets, Format(date_order=order if known else None, dotted=dotted)


def _split(text: str) -> tuple[str, str, int | None]:
    """The day as it was written, the time as ISO 8601 writes it, and minutes east of UTC."""
    found = _DAY.fullmatch(text)
    if not found or not found["hour"]:
        return found["day"] if found else "", "", None
    hour, offset = int(found["hour"]), 0 if found["utc"] else None
    if found["half"]:
        hour = hour % 12 + 12 * (found["half"] == "pm")
    if hours := found["hours"]:
        offset = 60 * int(hours) + int(hours[0] + (found["minutes"] or "0"))
    return found["day"], f"T{hour:02}{found['rest'].replace(',', '.')}", offset


def _iso_day(text: str, order: str, *, told: bool) -> str:
    """The day as YYYY-MM-DD if it can be in this order, or can be in only one; otherwise ''."""
    if text.isdigit():
        return f"{text[:4]}-{text[4:6]}-{text[6:]}"
    parts = re.findall(rf"\d+|{_MONTH}(?![a-z])", text)
    if len(parts) == 2:
        parts.insert(2 if parts[0].isdigit() else 1, "1")
    if parts[0] in _MONTHS:
        order = "mdy"
    elif len(parts[0]) == 4:
        order = "ymd"
    elif parts[1] in _MONTHS or ("." in text and not told):
        order = "dmy"
    year, month, day = (parts[order.index(letter)] for letter in "ymd")
    if len(year) == 1 or len(day) > 2:
        return ""
    century = "" if len(year) == 4 else "19" if int(year) >= 69 else "20"  # as in POSIX
    return f"{century}{year}-{_MONTHS.get(month) or int(month):02}-{int(day):02}"
