"""Reading `group_id` and `expires_at` from files."""

from tests.support.input_files import join_notes, parse_settings, read_inputs
from tests.support.models import make_model
from warmstart.offline.input import inputs
from warmstart.ranking.model import versions

SHOPIFY_PRODUCTS = """\
Handle,Title,Option1 Value,Variant SKU
hat,Wool Hat,Small,H-S
hat,,Large,H-L
mug,Tin Mug,Default Title,M
"""
SHOPIFY_ORDERS = "Email,Lineitem sku\nana@example.com,H-L\n"


def get_group_ids(items):
    return {item.item_id: item.group_id for item in items}


def test_shopify_handle_is_the_group_when_orders_name_skus(tmp_path):
    dataset = read_inputs(tmp_path, items=SHOPIFY_PRODUCTS, ratings=SHOPIFY_ORDERS)
    assert get_group_ids(dataset.items) == {"H-S": "hat", "H-L": "hat", "M": "mug"}
    versions.publish_model(make_model(dataset, "paper"), tmp_path / "model", 2)
    settings = parse_settings(f"model = '{tmp_path / 'model'}'")
    sent = inputs.read_inputs(settings, [tmp_path / "items.txt"], [], lambda _: None, needs_items=False)
    assert sent.items.records.keys() == {"H-S", "H-L", "M"}


def test_handle_is_no_group_outside_shopify_or_when_left_out(tmp_path):
    assert not read_inputs(tmp_path, items="item_id,title,handle\na,Post,@ana\n").items[0].group_id
    toml = "files.items = { item_id = 'Variant SKU', group_id = '' }"
    assert not read_inputs(tmp_path, toml, items=SHOPIFY_PRODUCTS).items[0].group_id


def test_woocommerce_variations_inherit_from_their_product(tmp_path):
    products = """\
ID,Type,SKU,Name,Published,In stock?,Categories,Parent
1,variable,tee,Tee,1,1,Shirts,
2,variation,tee-red,Tee - Red,1,1,,tee
3,"variation, virtual",tee-blue,Tee - Blue,1,0,,id:1
4,variable,,Cap,-1,1,Hats,
5,variation,cap-red,Cap - Red,1,1,,id:4
6,simple,mug,Mug,1,1,Kitchen,
"""
    dataset = read_inputs(tmp_path, items=products)
    assert [(item.item_id, item.group_id, item.categories, item.available, item.parent) for item in dataset.items] == [
        ("cap-red", "id:4", ("Hats",), False, ""),
        ("mug", "", ("Kitchen",), True, ""),
        ("tee", "tee", ("Shirts",), True, ""),
        ("tee-blue", "tee", ("Shirts",), False, ""),
        ("tee-red", "tee", ("Shirts",), True, ""),
    ]
    assert "skipped" not in join_notes(dataset)


def test_group_id_column_ignores_placeholders_and_float_suffixes(tmp_path):
    items = read_inputs(tmp_path, items="item_id,title,item_group_id\na,A,7.0\nb,B,7.0\nc,C,NaN\nd,D,\n").items
    assert get_group_ids(items) == {"a": "7", "b": "7", "c": "", "d": ""}


def test_expiry_is_read_and_an_unreadable_one_makes_the_item_unavailable(tmp_path):
    rows = "a,A,2021-01-31\nb,B,4102444800\nc,C,\nd,D,never\ne,E,0\nf,F,2021-13-45\n"
    items = read_inputs(tmp_path, items=f"item_id,title,expires_at\n{rows}").items
    assert [item.expires_at for item in items] == ["2021-01-31T00:00:00Z", "2100-01-01T00:00:00Z", "", "", "", ""]
    assert [item.item_id for item in items if not item.is_available_at(1_800_000_000_000)] == ["a", "f"]


def test_file_of_only_groups_and_expiry_patches_the_items(tmp_path):
    files = {"all.csv": "item_id,title\na,Hat\n", "update.csv": "item_id,group_id,expires_at\na,g,2030-01-01\n"}
    (item,) = read_inputs(tmp_path, items=files).items
    assert (item.title, item.group_id, item.expires_at) == ("Hat", "g", "2030-01-01T00:00:00Z")
