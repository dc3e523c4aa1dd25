"""Tests synthetic rows under the headers of well-known export formats."""

from tests.support.input_files import get_rating_rows, join_notes, read_inputs
from warmstart.offline.input.dataset_reader import read_dataset
from warmstart.schemas.events import Item
from warmstart.schemas.settings import Settings


def test_shopify_product_export(tmp_path):
    items = """\
Handle,Title,Body (HTML),Vendor,Product Category,Type,Tags,Published,Option1 Value,Variant SKU,Variant Price,Status
hat,Wool Hat,"<p>Warm &amp; soft.</p>
<style>p {}</style><p>Blue.</p>",Knitters,Apparel > Hats,Hat,"winter, wool",TRUE,Small,H-S,9.50,active
hat,,,,,,,,Large,H-L,9.50,
hat,,,,,,,,,,,
mug,Tin Mug,,Tinkers,,,,TRUE,Default Title,M,4.00,draft
tray,Oak Tray,,,,,,FALSE,Default Title,T,12.00,active
"""
    hat, mug, tray = read_inputs(tmp_path, "files.attributes.price = 'Variant Price'", items=items).items
    text = "Wool Hat", "Warm & soft. Blue."
    assert hat == Item("hat", "items", *text, ("Knitters",), ("winter", "wool"), type="Hat", attributes={"price": 9.5})
    assert (mug.categories, mug.available, tray.available) == ((), False, False)
    by_variant = read_inputs(tmp_path, "files.items.item_id = 'Variant SKU'", items=items)
    assert [(item.item_id, item.title, item.available) for item in by_variant.items] == [
        ("H-L", "Wool Hat", True),
        ("H-S", "Wool Hat", True),
        ("M", "Tin Mug", False),
        ("T", "Oak Tray", False),
    ]
    assert "skipped" not in join_notes(by_variant)


def test_shopify_order_export_implies_items(tmp_path):
    orders = """\
Name,Email,Financial Status,Created at,Lineitem quantity,Lineitem name,Lineitem sku,Notes,Vendor,Id,Tags,Tax 1 Value
#1001,ana@example.com,paid,2001-09-09 03:46:40 +0200,2,Wool Hat,H,,Knitters,55,vip,1.2
#1001,ana@example.com,,2001-09-09 03:46:40 +0200,1,Tin Mug,M,,Tinkers,,,
#1002,bo@example.com,paid,2001-09-09 03:46:40 +0200,1,Oak Tray,T,Ring twice,,56,,1.0
"""
    dataset = read_inputs(tmp_path, items={}, ratings=orders)
    assert dataset.items == [
        Item("H", "items", "Wool Hat", authors=("Knitters",)),
        Item("M", "items", "Tin Mug", authors=("Tinkers",)),
        Item("T", "items", "Oak Tray"),
    ]
    assert get_rating_rows(dataset) == [(0, "H", None, 1e9), (0, "M", None, 1e9), (1, "T", None, 1e9)]
    assert dataset.events.weights.tolist() == [2, 1, 1]


def test_invoice_export_implies_items_and_skips_returns(tmp_path):
    (path := tmp_path / "invoices.csv").write_text("""\
InvoiceNo,StockCode,Description,Quantity,InvoiceDate,UnitPrice,CustomerID,Country
1,85123A,BRASS LAMP,6,12/13/2010 8:26,2.55,17850.0,France
2,85123A,BRASS LAMP,1,12/1/2010 8:26,2.55,13047.0,France
3,85123A,damaged,1,12/1/2010 8:27,0,13047.0,France
C4,71053,TIN MUG,-2,12/1/2010 9:41,3.39,17850.0,France
5,22752,OAK TRAY,2,12/1/2010 9:45,7.65,,France
""")
    for items in ([], [path]):
        dataset = read_dataset(Settings(), items=items, ratings=[path])
        assert dataset.items == [Item("22752", "items", "OAK TRAY"), Item("85123A", "items", "BRASS LAMP")]
        assert dataset.ratings.amounts.tolist() == [2, 6, 2]  # the last is a guest's
        assert "or it was returned (line 5" in join_notes(dataset)


def test_review_title_is_not_used_as_item_title(tmp_path):
    reviews = "user_id,asin,rating,title,category\na,1,5,Great!,Toys\nb,1,1,Awful,Toys\nc,2,4,Fine,Games\n"
    assert read_inputs(tmp_path, items={}, ratings=reviews).items == [
        Item("1", "items", categories=("Toys",)),
        Item("2", "items", categories=("Games",)),
    ]


def test_recbole_atomic_files(tmp_path):
    items = "item_id:token\tmovie_title:token_seq\trelease_year:token\tclass:token_seq\n"
    items += "1\tPaper Moons\t1995\tDrama War\n2\tUntold\tunkonwn\tComedy\n"
    ratings = "user_id:token\titem_id:token\trating:float\ttimestamp:float\n9\t1\t2.0\t881250949.0\n"
    dataset = read_inputs(tmp_path, items=items, ratings=ratings)
    assert dataset.items == [
        Item("1", "items", "Paper Moons", categories=("Drama", "War"), published_at="1995-01-01T00:00:00Z"),
        Item("2", "items", "Untold", categories=("Comedy",)),
    ]
    assert get_rating_rows(dataset) == [(0, "1", 2, 881_250_949)]


def test_movielens_1m_format(tmp_path):
    toml = """[[files.groups]]
    match = "movies.dat"
    header = ["item_id", "title", "genres"]
    encoding = "latin-1"
    [[files.groups]]
    match = "ratings.dat"
    header = ["user_id", "item_id", "rating", "timestamp"]"""
    movies = '1::"Café" Tide, The: A Tale (1995)::Drama|War|Action\n2::Untold, An (2001)::Drama|Comedy|War\n'
    dataset = read_inputs(
        tmp_path, toml, items={"movies.dat": movies.encode("latin-1")}, ratings={"ratings.dat": "9::1::3::5"}
    )
    assert dataset.items[0] == Item(
        "1", "items", '"Café" Tide, The: A Tale (1995)', categories=("Drama", "War", "Action")
    )
    assert get_rating_rows(dataset) == [(0, "1", 3, 5)]


def test_book_crossing_format(tmp_path):
    books = r""""ISBN";"Book-Title";"Book-Author";"Year-Of-Publication";"Publisher"
"0195153448";"Say \"When\"; Then Stop";"A. Writer";"2002";"Press"
"034545104X";"Twelve \"";"B. Writer";"0";"Press"
"0002005018";"Plain";"C. Writer";"1991";"Press"
"""
    ratings = '"User-ID";"ISBN";"Book-Rating"\n"1";"034545104X";"0"\n"1";"0195153448";"3"\n'
    dataset = read_inputs(tmp_path, "positive = 7\nfiles.unrated = 0", items=books, ratings=ratings)
    assert [(item.title, item.published_at[:4]) for item in dataset.items] == [
        ("Plain", "1991"),
        ('Say "When"; Then Stop', "2002"),
        ('Twelve "', ""),
    ]
    assert get_rating_rows(dataset) == [(0, "0195153448", 3, 0), (0, "034545104X", None, 0)]


def test_last_fm_format(tmp_path):
    artists = "id\tname\turl\tpictureURL\n51\tThe Lamps\tu\tp\n52\tDesk\tu\t\n"
    dataset = read_inputs(tmp_path, items=artists, ratings="userID\tartistID\tweight\r\n2\t51\t13883\r\n2\t52\t1\r\n")
    assert [item.title for item in dataset.items] == ["The Lamps", "Desk"]
    assert (dataset.events.weights.tolist(), [row[2] for row in get_rating_rows(dataset)]) == ([13883, 1], [None, None])
